"""From `--devices` and `--ray` to a fleet."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Iterator, Sequence

from kernelpick.core.errors import InputError, show
from kernelpick.tuner.executors.local import local_workers
from kernelpick.tuner.executors.workers import Fleet

MAX_DEVICES = 128


@contextlib.contextmanager
def open_fleet(modules: Sequence[str], devices: str | int | None, ray: str | None, timeout_s: float) -> Iterator[Fleet]:
    """Starts a measuring child for each device, and leaves none behind. `timeout_s` is each candidate's."""
    choices, names, halted = parse_devices(devices), [os.fspath(module) for module in modules], threading.Event()
    with contextlib.ExitStack() as stack:
        if ray is None:
            workers = local_workers(names, choices, timeout_s, halted, stack)
        else:
            from kernelpick.tuner.executors.cluster import cluster_workers

            workers = cluster_workers(ray, names, choices, timeout_s, halted, stack)
        stack.callback(halted.set)  # So that the builders all drop their work at once, not in turn.
        yield Fleet(workers, halted)


def parse_devices(devices: str | int | None) -> list[str]:
    """Nothing for the default, `all` alone, or a list of `cpu` and indexes."""
    if devices is None:
        return []
    choices = [part.strip() for part in str(devices).lower().split(",")]
    if choices != ["all"] and not all(re.fullmatch("cpu|[0-9]{1,4}", choice) for choice in choices):
        raise InputError(f"--devices takes cpu or one GPU's index, several as in 0,2,3, or all; got {show(devices)}")
    if len(choices) > MAX_DEVICES:
        raise InputError(f"--devices lists {len(choices)} devices; list at most {MAX_DEVICES}")
    gpus = [int(choice) for choice in choices if choice.isdecimal()]
    if repeated := [index for index in gpus if gpus.count(index) > 1]:
        raise InputError(f"--devices lists GPU {repeated[0]} twice; list it once, as it runs one measurement at a time")
    return choices
