"""What the two stages' ops share: their fields, their tuning inputs and the checking of their arguments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelpick.core.errors import InputError
from kernelpick.core.spec.fields import Field
from kernelpick.kernels.authoring.arguments import FLOATS, expect_tensor
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.op import Shape
from kernelpick.kernels.shared.experts.routing import ROUTING, draw_ids
from kernelpick.kernels.shared.experts.sorting import MAX_EXPERTS, empty_sorting, groups_of, sort_with_torch
from kernelpick.kernels.shared.mxfp4.layouts import LAYOUTS, Form, as_stored
from kernelpick.kernels.shared.mxfp4.weights import Mxfp4Weights
from kernelpick.kernels.shared.selection import MAX_TOP_K

FIELDS = [
    Field("model_dim"),
    Field("inter_dim"),
    Field("experts"),
    Field("top_k"),
    Field(
        "layout",
        default="plain",
        choices=list(LAYOUTS),
        per_family=[
            ("planes64", "arch == 'sm_90'"),
            ("planes32", "arch == 'sm_90'"),
            ("aiter", "backend == 'hip'"),
            ("plain", "arch != 'sm_90'"),
        ],
    ),
    ROUTING,
]
REQUIRES = f"top_k <= min(experts, {MAX_TOP_K}) and experts <= {MAX_EXPERTS}"
EXAMPLES = [
    {"tokens": tokens, "model_dim": model_dim, "inter_dim": inter_dim, "experts": 8, "top_k": 3, "layout": layout}
    for tokens, model_dim, inter_dim, layout in [
        (1, 512, 384, "aiter"),
        (150, 256, 512, "aiter_gate_up"),
        (7, 160, 96, "plain"),
        (2, 512, 384, "planes64"),
        (5, 128, 128, "planes64"),
        (20, 128, 256, "planes64"),
        (37, 288, 352, "planes32"),
        (150, 256, 256, "planes64"),
        (300, 192, 320, "planes64"),
    ]
]
# The RMS of the weights that `shared_inputs` draws.
WEIGHT_RMS = 0.19


def shared_inputs(shape: Shape, new: Inputs, n: int, k: int) -> dict[str, Any]:
    """Any bytes are valid codes in any layout, so the weights are drawn as they are stored."""
    experts, form = shape["experts"], Form(shape["layout"], n, k)
    (*rows, width), scale_size = form.stored_sizes(experts)
    topk_ids = draw_ids(shape, new)
    order, tiles = empty_sorting(topk_ids, experts)
    if new.generator is not None:
        sort_with_torch(topk_ids, order, tiles, experts)
    return {
        "codes": new.integers((*rows, width // 4), torch.int32, -(2**31), 2**31).view(torch.uint8),
        "scales": as_stored(new.integers(scale_size, torch.uint8, 120, 125), form),
        "form": form,
        "bias": new.normal((experts, n), torch.float32, std=0.5),
        "topk_ids": topk_ids,
        "order": order,
        "tiles": tiles,
    }


def active_share(topk_ids: Tensor, codes: Tensor, **_: Any) -> float:
    """The share of the experts that have a token."""
    groups = groups_of(topk_ids, len(codes))
    return len(groups[groups < len(codes)].unique()) / len(codes)


def expect_weights(name: str, weights: Any, bias: Any, device: torch.device) -> None:
    if not isinstance(weights, Mxfp4Weights):
        raise InputError(f"{name} must be Mxfp4Weights, got {type(weights).__name__}; use Mxfp4Weights.from_plain")
    if weights.device != device:
        raise InputError(f"{name} is on {weights.device} and the first argument on {device}; move it with .to()")
    if bias is not None:
        expect_tensor(f"the bias of {name}", bias, weights.shape[:2], FLOATS, device)
