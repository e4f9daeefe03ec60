"""What runs on a Ray node: one device and its compilers. It never sees the database."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

from kernelpick.core.errors import KernelpickError
from kernelpick.core.hardware import visibility
from kernelpick.tuner.child.jobs import Job, R
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.executors.compilers import LocalCompilers
from kernelpick.tuner.executors.device import LocalDevice
from kernelpick.tuner.executors.local import require_torch
from kernelpick.tuner.executors.process import Cancelled, ChildLost, OutOfTime


class Actor:
    """Its methods run on several threads. Its children end with its process, however that ends."""

    def __init__(self) -> None:
        self._measuring = threading.Lock()
        self._cancelled: set[int] = set()

    def ping(self) -> None:
        pass

    def cancel(self, ticket: int) -> None:
        self._cancelled.add(ticket)

    def run(self, ticket: int, method: str, *arguments: Any) -> Any:
        """An expected error is returned, so that only a failure of the actor itself comes back as Ray's."""
        try:
            return getattr(self, f"_{method}")(*arguments, lambda: ticket in self._cancelled)
        except (ChildLost, OutOfTime, KernelpickError) as error:
            return error
        finally:
            self._cancelled.discard(ticket)

    def _start(self, modules: Sequence[str], use_gpu: bool, cores: int, cancelled: Cancelled) -> tuple[Machine, float]:
        require_torch()
        self._device = LocalDevice(modules, use_gpu, _own_gpu() if use_gpu else None, cancelled)
        machine = self._device.machine
        self._compilers = LocalCompilers(modules, machine.target, machine.lds_bytes, cores)
        return machine, self._device.restart_s

    def _measure(self, job: Job[R], timeout_s: float, renew: bool, cancelled: Cancelled) -> R:
        with self._measuring:  # The driver does not wait for a job that it has cancelled.
            if renew:
                self._device.renew()
            # Clocks differ between nodes, so the driver keeps the deadline, and cancels.
            return self._device.measure(job, timeout_s, float("inf"), cancelled)

    def _compile(self, job: Job[R], timeout_s: float, cancelled: Cancelled) -> R:
        return self._compilers.compile(self, job, timeout_s, cancelled)


def _own_gpu() -> dict[str, str]:
    import ray

    # Ray has no public way to ask which variable it manages, or what that held.
    from ray._private.accelerators import get_accelerator_manager_for_resource
    from ray._private.worker import global_worker

    manager: Any = get_accelerator_manager_for_resource("GPU")
    listed = global_worker.original_visible_accelerator_ids.get("GPU")
    gpu = ray.get_runtime_context().get_accelerator_ids()["GPU"][0]
    variable = manager.get_visible_accelerator_ids_env_var()
    return visibility.pinned_by_ray(os.environ, variable, listed, gpu, visibility.KFD.exists())
