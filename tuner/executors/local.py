"""A fleet of this machine's devices."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import threading
from collections import Counter
from collections.abc import Sequence

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.core.hardware import visibility
from kernelpick.tuner.executors.builder import Builder, core_count
from kernelpick.tuner.executors.compilers import LocalCompilers
from kernelpick.tuner.executors.device import LocalDevice
from kernelpick.tuner.executors.runner import Runner
from kernelpick.tuner.executors.workers import Worker, together


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise KernelpickError("tuning needs torch. Install your GPU's build of it, or: pip install 'kernelpick[tuner]'")


def compile_cores(cores: int, devices: int) -> int:
    """One core each is left for the supervising process and for the measuring children."""
    return max(1, cores - 1 - devices)


def local_workers(
    modules: Sequence[str],
    choices: Sequence[str],
    timeout_s: float,
    halted: threading.Event,
    stack: contextlib.ExitStack,
) -> list[Worker]:
    """`choices` are as `parse_devices` gives them. `stack` is given all that must be closed."""
    require_torch()

    def start(choice: str | None) -> LocalDevice:
        use_gpu = None if choice is None else choice != "cpu"
        environment = visibility.pinned(os.environ, int(str(choice)), visibility.KFD.exists()) if use_gpu else None
        try:
            device = LocalDevice(modules, use_gpu, environment, halted.is_set)
        except KernelpickError as error:
            if not use_gpu or len(choices) == 1:
                raise
            raise (InputError if isinstance(error, InputError) else KernelpickError)(f"GPU {choice}: {error}") from None
        stack.callback(device.close)
        return device

    devices = []
    if choices in ([], ["all"]):
        # Only a child can count the GPUs, since this process never imports torch.
        devices.append(start(None))
        choices = [str(index) for index in range(max(1, devices[0].gpu_count() if choices else 1))]
    devices += together([functools.partial(start, choice) for choice in choices[len(devices) :]], halted)

    builds_for = Counter((device.machine.target, device.machine.lds_bytes) for device in devices)
    cores = {
        key: max(1, compile_cores(core_count(), len(devices)) * n // len(devices)) for key, n in builds_for.items()
    }
    pools = {key: stack.enter_context(contextlib.closing(LocalCompilers(modules, *key, cores[key]))) for key in cores}
    workers = []
    for place, (choice, device) in enumerate(zip(choices, devices, strict=True)):
        key = device.machine.target, device.machine.lds_bytes
        builder = Builder(pools[key], cores[key], timeout_s, halted.is_set)
        stack.callback(builder.close)
        name = f"cpu {place}" if device.machine.target.backend == "cpu" else f"GPU {choice}"
        workers.append(Worker(name, Runner(device, timeout_s, halted.is_set), builder))
    return workers
