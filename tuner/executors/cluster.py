"""A fleet of a Ray cluster's devices: one actor for each."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.core.usage.recordings import is_recording
from kernelpick.tuner.executors.builder import MAX_WORKERS, Builder
from kernelpick.tuner.executors.connection import connected
from kernelpick.tuner.executors.local import compile_cores
from kernelpick.tuner.executors.process import WorkerLost
from kernelpick.tuner.executors.remote import Remote
from kernelpick.tuner.executors.runner import Runner
from kernelpick.tuner.executors.workers import Worker, together

PLACE_TIMEOUT_S = 60
_log = logging.getLogger("kernelpick")


class Seat(NamedTuple):
    """Where one actor goes. `cores` is its share of the node's, for compiling."""

    name: str
    node: str
    use_gpu: bool
    cores: int


def seats(nodes: Sequence[dict[str, Any]], on_cpu: bool) -> list[Seat]:
    """One for each GPU of `ray.nodes()`. With `on_cpu`, or in a cluster with no GPU, one for each node."""
    alive = [node for node in nodes if node["Alive"]]
    use_gpu = not on_cpu and any(node["Resources"].get("GPU", 0) >= 1 for node in alive)
    found = []
    for node in alive:
        count = int(node["Resources"].get("GPU", 0)) if use_gpu else 1
        where = f"node {node['NodeManagerAddress']} ({node['NodeID'][:8]})"
        for place in range(count):
            cores = max(1, min(compile_cores(int(node["Resources"].get("CPU", 0)), count) // count, MAX_WORKERS))
            found.append(Seat(f"worker {place} of {where}" if use_gpu else where, node["NodeID"], use_gpu, cores))
    return found


def cluster_workers(
    address: str,
    modules: Sequence[str],
    choices: Sequence[str],
    timeout_s: float,
    halted: threading.Event,
    stack: contextlib.ExitStack,
) -> list[Worker]:
    """`choices` are as `parse_devices` gives them. `stack` is given all that must be closed."""
    if choices not in ([], ["all"], ["cpu"]):
        raise InputError(f"with --ray, --devices takes all or cpu, since Ray assigns the GPUs; got {','.join(choices)}")
    driver = stack.enter_context(connected(address))
    # Only the names travel. An actor's working folder is not this one, so paths are made absolute.
    modules = [str(Path(name).absolute()) if name.endswith(".py") or is_recording(name) else name for name in modules]
    losses: list[str] = []

    def start(seat: Seat) -> Worker | None:
        remote = Remote(driver, driver.place(seat.node, seat.use_gpu, seat.cores))
        stack.callback(remote.close)
        try:
            remote.await_placement(PLACE_TIMEOUT_S, halted.is_set)
            remote.start(modules, seat.use_gpu, seat.cores, halted.is_set)
        except InputError as error:
            raise InputError(f"on {seat.name}: {error}") from None
        except KernelpickError as error:
            remote.close()  # Or it would take its GPU once that is free, and hold it unused.
            losses.append(f"{seat.name}: {error}")
            return None
        builder = Builder(remote, seat.cores, timeout_s, halted.is_set)
        stack.callback(builder.close)
        return Worker(seat.name, Runner(remote, timeout_s, halted.is_set), builder)

    jobs = [functools.partial(start, seat) for seat in seats(driver.nodes(), choices == ["cpu"])]
    if not (workers := [worker for worker in together(jobs, halted) if worker]):
        raise WorkerLost(f"no worker started in the Ray cluster at {address}. {'; '.join(losses[:3])}")
    for loss in losses:
        _log.warning("going on without %s", loss)
    return workers
