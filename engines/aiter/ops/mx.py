"""MX tensors, as bytes: 32 values along the last size share a power of two."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.tensors import FP4, unpack_fp4

GROUP = 32
FP4_RMS = 2.9  # Of its sixteen values.
_BIAS = 127


def powers(new: Inputs, size: Sequence[int], around: float) -> Tensor:
    """The scales of a tensor of this size."""
    middle = _BIAS + round(math.log2(around))
    return new.integers((*size[:-1], size[-1] // GROUP), torch.uint8, middle - 1, middle + 1)


def fp4(new: Inputs, size: Sequence[int], std: float) -> tuple[Tensor, Tensor]:
    return new.integers((*size[:-1], size[-1] // 2), torch.uint8, 0, 256), powers(new, size, std / FP4_RMS)


def values(codes: Tensor, scale: Tensor) -> Tensor:
    elements = unpack_fp4(codes) if codes.dtype == torch.uint8 else codes.float()
    return elements * (scale.float() - _BIAS).exp2().repeat_interleave(GROUP, -1)


def shuffled(scale: Tensor) -> Tensor:
    """AITER would pad with whatever is in memory, which may be NaN."""
    from aiter.utility.fp4_utils import e8m0_shuffle

    padding = (0, -scale.shape[1] % 8, 0, -scale.shape[0] % 256)
    return e8m0_shuffle(torch.nn.functional.pad(scale, padding, value=_BIAS))  # type: ignore[no-any-return]


def as_fp4(codes: Tensor) -> Tensor:
    return codes.view(FP4)


def as_e8m0(scale: Tensor) -> Tensor:
    return scale.view(torch.float8_e8m0fnu)
