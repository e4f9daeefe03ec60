"""Stage 1 of a mixture of experts, for the activations that `moe_stage1` does not fuse."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelpick.core.errors import InputError
from kernelpick.core.spec.fields import Field
from kernelpick.kernels.authoring.arguments import INDICES, dense, expect_tensor
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.op import Op, Shape
from kernelpick.kernels.authoring.tolerance import Tolerance
from kernelpick.kernels.ops.moe_sort import Sorting, sorting_for, sorting_from
from kernelpick.kernels.ops.moe_up.variants import DEFAULTS, VARIANTS, activated
from kernelpick.kernels.runtime.tracing import is_traced, opaque
from kernelpick.kernels.shared.activation import limit_for
from kernelpick.kernels.shared.experts import eager, families, traced
from kernelpick.kernels.shared.experts.tiles import Operands
from kernelpick.kernels.shared.mxfp4.weights import Mxfp4Weights

__all__ = ["moe_up"]


def moe_up(
    x: Tensor,
    weights: Mxfp4Weights,
    topk_ids: Tensor,
    bias: Tensor | None = None,
    sorting: Sorting | None = None,
    *,
    activation: str = "clamped_silu",
    limit: float | None = None,
    routing: str = "uniform",
) -> Tensor:
    """As `moe_stage1`, with other activations.

    Args:
        weights: Of shape `(experts, 2 * inter_dim, model_dim)`, or with `relu2` `(experts, inter_dim, model_dim)`.
        activation: `clamped_silu` is `silu(min(gate, limit)) * clip(up)`. `relu2` has no gate: `max(up, 0) ** 2`.
        limit: The clamp of `clamped_silu`. By default, or at zero or less, there is none.
    """
    if is_traced():
        parts = traced.tensors_of(sorting)
        return _node(x, topk_ids, bias, parts, activation, limit, routing, *traced.flatten(weights))  # type: ignore[no-any-return]
    clamp = check_up(x, weights, bias, activation, limit)
    tokens, (experts, n, k) = len(x), weights.shape
    expect_tensor("topk_ids", topk_ids, (tokens, "top_k"), INDICES, x.device)
    top_k, width = topk_ids.shape[1], n // rows_per_column(activation)
    sorting = sorting_for(topk_ids, experts, sorting, routing)
    out = x.new_empty((tokens, top_k, width))
    if tokens:
        OP.dispatch(
            x.contiguous(), weights.codes, weights.scales, weights.form, dense(bias),
            sorting.topk_ids, sorting.order, sorting.tiles, activation, clamp, out,
            tokens=tokens, model_dim=k, inter_dim=width, experts=experts, top_k=top_k, layout=weights.layout,
            routing=routing, activation=activation,
        )  # fmt: skip
    return out


def rows_per_column(activation: str) -> int:
    return 1 if activation == "relu2" else 2


def _run_node(x: Tensor, ids: Tensor, bias: Tensor | None, parts: list[Tensor], *rest: Any) -> Tensor:
    (activation, limit, routing), weights = rest[:3], traced.unflatten(*rest[3:])
    sorting = sorting_from(parts, weights.shape[0])
    return moe_up(x, weights, ids, bias, sorting, activation=activation, limit=limit, routing=routing)


_node = opaque(
    "moe_up(Tensor x, Tensor topk_ids, Tensor? bias, Tensor[] sorting, str activation, float? limit, str routing,"
    f" {traced.WEIGHTS}) -> Tensor",
    _run_node,
    lambda x, ids, *rest: x.new_empty((*ids.shape, traced.unflatten(*rest[5:]).form.n // rows_per_column(rest[2]))),
)


def check_up(
    x: Tensor, weights: Mxfp4Weights, bias: Tensor | None, activation: str, limit: float | None, name: str = "weights"
) -> float:
    """Refuses bad arguments, and gives the limit as the kernels take it."""
    expect_tensor("x", x, ("tokens", "model_dim"), (torch.bfloat16,))
    families.expect_weights(name, weights, bias, x.device)
    expect_tensor("x", x, ("tokens", weights.form.k), (torch.bfloat16,))
    ACTIVATION.check(activation)
    if weights.form.n % rows_per_column(activation):
        raise InputError(f"{activation} needs as many gate rows as up rows, so an even n; got {weights}")
    if (clamp := limit_for(activation, limit)) < 1e38 and activation == "relu2":
        raise InputError(f"the activation relu2 has no limit, got {limit}; leave it out")
    return clamp


def _inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    tokens, inter_dim, k, activation = shape["tokens"], shape["inter_dim"], shape["model_dim"], shape["activation"]
    return {
        "x": new.normal((tokens, k), torch.bfloat16, std=4 * k**-0.5 / families.WEIGHT_RMS),
        **families.shared_inputs(shape, new, rows_per_column(activation) * inter_dim, k),
        "activation": activation,
        # Low enough that clamping after the SiLU, and not before it, would fail the check.
        "limit": 2.0,
        "out": new.output((tokens, shape["top_k"], inter_dim), torch.bfloat16),
    }


def _reference(
    x: Tensor, topk_ids: Tensor, activation: str, limit: float, out: Tensor, **shared: Any
) -> dict[str, Tensor]:
    products = eager.reference_products(Operands(x, **shared, top_k=topk_ids.shape[1]), topk_ids)
    return {"out": activated(products, shared["form"], topk_ids, activation, limit)}


ACTIVATION = Field("activation", default="clamped_silu", choices=["clamped_silu", "relu2"])
_SIZES = {"experts": 8, "top_k": 3, "model_dim": 288}
OP = Op(
    name="moe_up",
    summary="A mixture of experts' stage 1 with a clamped SiLU, or with a squared ReLU and no gate.",
    fields=[*families.FIELDS, ACTIVATION],
    requires=f"{families.REQUIRES} and model_dim % 32 == 0 and (layout != 'aiter_gate_up' or inter_dim % 32 == 0"
    " or (activation != 'relu2' and inter_dim % 16 == 0))",
    variants=VARIANTS,
    defaults=DEFAULTS,
    inputs=_inputs,
    reference=_reference,
    baseline="unfused PyTorch",
    tolerance=lambda shape: Tolerance(worst=2**-7, rms=2**-8),
    cold=["codes", "scales"],
    cold_share=families.active_share,
    examples=[
        {"tokens": 5, "inter_dim": 96, "layout": "aiter", **_SIZES},
        {"tokens": 37, "inter_dim": 160, "layout": "planes64", "activation": "relu2", **_SIZES},
    ],
)
