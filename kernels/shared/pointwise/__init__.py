"""What the ops that only stream memory share: rows to work on, one search space, and their tolerance."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kernelpick.core.errors import InputError
from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.op import Default, Param
from kernelpick.kernels.authoring.arguments import FLOAT_DTYPES
from kernelpick.kernels.authoring.op import Shape, Variant
from kernelpick.kernels.authoring.tolerance import Tolerance

Config = Mapping[str, Any]
# Hopper can set a kernel up while the one before it drains. The kernel then waits before it touches memory.
EARLY_LAUNCH = {"early_launch": Param([True], when="arch == 'sm_90'")}


def dtype_field(default: str) -> Field:
    return Field("dtype", default=default, choices=list(FLOAT_DTYPES))


def launch_options(config: Config) -> dict[str, Any]:
    """For a kernel with an `EARLY` parameter."""
    early = config.get("early_launch", False)
    return {"EARLY": early, "num_warps": config["num_warps"], **({"launch_pdl": True} if early else {})}


def as_rows(name: str, tensor: Tensor, kept: int = 1) -> Tensor:
    """`tensor` with all but its last `kept` sizes merged into one, and a unit last stride. A view where it can be."""
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dim() < kept:
        raise InputError(
            f"{name} must have at least {kept} dimension{'s' * (kept > 1)}, got shape {list(tensor.shape)}"
        )
    if tensor.dim() != kept + 1:
        tensor = tensor.reshape(tensor.shape[:-kept].numel(), *tensor.shape[-kept:])
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def streaming_variant(run: Callable[..., None], row: str, supports: str = "True") -> Variant:
    """`row` is an expression for a token's elements. A program takes `block` elements, across tokens."""
    return Variant(
        "stream",
        run,
        space={"block": [1024, 256, 512, 2048, 4096], "num_warps": [4, 2, 8], **EARLY_LAUNCH},
        supports=f"backend != 'cpu' and {row} < {2**30} and tokens * {row} < {2**38} and {supports}",
        search=f"2 <= block // (num_warps * wave_size) <= 16 and (block == 256 or 4 * block <= tokens * {row})",
        replayable=True,
    )


def streaming_defaults(row: str) -> list[Default]:
    """Small calls are spread thinly over the compute units. In large ones each lane moves 16 bytes or more."""
    return [
        Default("stream", {"block": 256, "num_warps": 2}, f"tokens * {row} <= 65536"),
        Default("stream", {"block": 2048}, "wave_size == 64"),
        Default("stream", {}),
    ]


def one_rounding(shape: Shape) -> Tolerance:
    """For a result worked out in fp32 and rounded once to the shape's dtype."""
    step = max(torch.finfo(FLOAT_DTYPES[shape["dtype"]]).eps, 4e-6)
    return Tolerance(worst=step, rms=step / 2)
