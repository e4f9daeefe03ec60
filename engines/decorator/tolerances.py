"""How close a Triton kernel's outputs must be where its author does not say."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from kernelpick.kernels.authoring.tolerance import Tolerance

_FP8_STEPS = {
    torch.float8_e4m3fn: 2**-3,
    torch.float8_e4m3fnuz: 2**-3,
    torch.float8_e5m2: 2**-2,
    torch.float8_e5m2fnuz: 2**-2,
}


class UsualTolerance(Tolerance):
    def suited_to(self, dtype: torch.dtype) -> Tolerance:
        """An FP8 output may round to the neighbouring value, and rounding alone is a fifth of a step on average."""
        step = _FP8_STEPS.get(dtype)
        return type(self)(1.25 * step, 0.4 * step, torch.finfo(dtype).smallest_normal) if step else self


# By the coarsest of these among the tensors: a few roundings at worst, and about two on average. FP8 matrix units
# keep fewer bits than fp32 while they add.
_TOLERANCES = dict.fromkeys([torch.bfloat16, *_FP8_STEPS], UsualTolerance(2**-5, 2**-7)) | {
    torch.float16: UsualTolerance(2**-8, 2**-10)
}
_FINE = UsualTolerance(1e-4, 1e-5)


def usual_tolerance(dtypes: Collection[Any]) -> Tolerance:
    return next((tolerance for dtype, tolerance in _TOLERANCES.items() if dtype in dtypes), _FINE)
