"""Checking a call's arguments, before any launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelpick.core.errors import InputError, show

FLOAT_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
FLOAT_DTYPES = {name: dtype for dtype, name in FLOAT_NAMES.items()}
FLOATS = tuple(FLOAT_NAMES)
INDICES = (torch.int32, torch.int64)


def dense(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def expect_size(name: str, value: Any, most: int = 2**31 - 1) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise InputError(f"{name} must be an int from 1 to {most}, got {show(value)}")


def expect_tensor(
    name: str,
    value: Any,
    sizes: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    contiguous: bool = False,
) -> None:
    """Raises `InputError` unless `value` is such a tensor. A string in `sizes` names a size that may be any."""
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    shape = value.shape
    fits = len(shape) == len(sizes)
    if fits:
        for axis, size in enumerate(sizes):  # A plain loop: this runs on every call, and a generator costs 0.5 us.
            if type(size) is not str and size != shape[axis]:  # torch 2.11's compiler misreads `size.__class__`.
                fits = False
    if not fits:
        raise InputError(f"{name} must have shape [{', '.join(map(str, sizes))}], got {list(shape)}")
    if value.dtype not in dtypes:
        raise InputError(f"{name} must be {' or '.join(map(str, dtypes))}, got {value.dtype}; convert it with .to()")
    if device is not None and value.device != device:
        raise InputError(f"{name} is on {value.device} and the first argument on {device}; put them on one device")
    if not (value.is_cuda or value.is_cpu):
        raise InputError(f"{name} is on {value.device}; it must be on a CUDA or ROCm GPU, or on the CPU")
    if contiguous and not value.is_contiguous():
        raise InputError(f"{name} must be contiguous, got strides {list(value.stride())}")
