"""What AITER asks of a machine: Triton's driver, its padding rule, and its compiled modules."""

import ctypes
import functools
import os
import types
from pathlib import Path

import stand_in_device
import triton
from triton.backends.compiler import GPUTarget


def install(core):
    target = GPUTarget("hip", os.environ["STAND_IN_ARCH"], 64)
    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: target))
    real = core.compile_ops

    def compile_ops(module, *arguments, **options):
        if module == "module_aiter_core":
            return real(module, *arguments, **options)
        if module == "module_gemm_common":
            return lambda declared: ctypes.CDLL(Path(core.AITER_ROOT_DIR, "padding.so")).getPaddedM
        if os.environ.get("STAND_IN_DEVICE"):
            return functools.partial(stand_in_device.compiled, core, module)
        return device_call

    core.compile_ops = compile_ops
    if os.environ.get("STAND_IN_DEVICE"):
        stand_in_device.install_builds(core)


def device_call(declared):
    @functools.wraps(declared)
    def call(*arguments, **options):
        raise NotImplementedError(f"{declared.__name__} needs a GPU")

    return call
