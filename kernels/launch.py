"""Launching Triton kernels with little host time, and importing them where there is no Triton."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelpick.core.errors import KernelpickError

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = tl = None

__all__ = ["Kernel", "cdiv", "kernel", "tl", "triton"]

_Tensor = torch.Tensor
_IS_HIP = torch.version.hip is not None
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
# Triton specialises an integer on being 1, on dividing by 16 and on fitting 32 bits. These bits decide the last two.
_SPECIALISING_BITS = ~0x7FFFFFF0


def cdiv(a: int, b: int) -> int:
    """`a / b` rounded up. `triton.cdiv` costs microseconds on the host."""
    return -(a // -b)


class Kernel:
    """A Triton kernel, called as `kernel(grid, *arguments, **constants_and_options)`.

    The first call with each specialisation goes through Triton's JIT. Later ones go straight to the compiled
    kernel, keyed on everything that Triton specialises on. The first argument must be a tensor.
    """

    def __init__(self, fn: Callable[..., None], do_not_specialize: Sequence[str]) -> None:
        self.fn = fn
        self.jit = triton.jit(fn, do_not_specialize=list(do_not_specialize)) if triton else None
        self._parameters = list(inspect.signature(fn).parameters.values())
        self._compiled: dict[tuple[Any, ...], tuple[Any, Any, tuple[Any, ...]]] = {}

    def __call__(self, grid: tuple[int, int, int], *args: Any, **constants: Any) -> None:
        device = args[0].get_device()
        traits = [device, *constants, *constants.values()]
        values = []
        for arg in args:
            if arg.__class__ is int:
                traits.append(None if arg == 1 else arg & _SPECIALISING_BITS)
            elif isinstance(arg, _Tensor):
                if _IS_HIP:  # Buffer instructions are used on storage under 2 GiB.
                    traits.append(arg.untyped_storage().size() >> 31)
                traits.append(arg.dtype)
                arg = arg.data_ptr()
                traits.append(arg & 15)
            else:
                traits.append(arg.__class__)
            values.append(arg)
        key = tuple(traits)
        entry = self._compiled.get(key)
        if entry is None or _profiled():
            self._launch_through_jit(key if device >= 0 else None, grid, args, constants)
            return
        run, compiled, trailing = entry
        stream = _current_stream(device)
        run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *values, *trailing)

    def _launch_through_jit(
        self, key: tuple[Any, ...] | None, grid: tuple[int, int, int], args: tuple[Any, ...], constants: dict[str, Any]
    ) -> None:
        if self.jit is None:
            raise KernelpickError("this kernel needs Triton, which is not installed; run `kernelpick doctor`")
        compiled = self.jit[grid](*args, **constants)
        if key is not None and compiled is not None:
            trailing = tuple(constants.get(p.name, p.default) for p in self._parameters[len(args) :])
            self._compiled[key] = compiled.run, compiled, trailing


def _profiled() -> bool:
    """Whether a profiler has hooked Triton's launches, which only the JIT's path reports."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def kernel(*, do_not_specialize: Sequence[str] = ()) -> Callable[[Callable[..., None]], Kernel]:
    """Takes the place of `@triton.jit`. With the token count in `do_not_specialize`, one binary serves any size."""
    return lambda fn: Kernel(fn, do_not_specialize)
