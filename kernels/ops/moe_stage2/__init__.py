"""A mixture of experts' down projection, bf16 x MXFP4, with the sum over each token's experts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelpick.core.spec.fields import Field
from kernelpick.kernels.authoring.arguments import FLOATS, INDICES, dense, expect_tensor
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.launch import empty
from kernelpick.kernels.authoring.op import Op, Shape
from kernelpick.kernels.authoring.tolerance import Tolerance
from kernelpick.kernels.ops.moe_sort import Sorting, sorting_for, sorting_from
from kernelpick.kernels.ops.moe_stage2.variants import VARIANTS, combined
from kernelpick.kernels.runtime.tracing import is_traced, opaque
from kernelpick.kernels.shared.experts import eager, families, traced
from kernelpick.kernels.shared.experts.defaults import DEFAULTS
from kernelpick.kernels.shared.experts.tiles import Operands
from kernelpick.kernels.shared.mxfp4.weights import STAGE_OPS, Mxfp4Weights

__all__ = ["Mxfp4Weights", "moe_stage2"]


def moe_stage2(
    a: Tensor,
    weights: Mxfp4Weights,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    bias: Tensor | None = None,
    sorting: Sorting | None = None,
    *,
    deterministic: bool = False,
    routing: str = "uniform",
) -> Tensor:
    """`out[t] = sum over s of topk_weights[t, s] * (weights[e] @ a[t, s] + bias[e])`, where `e = topk_ids[t, s]`.

    Gives bf16 `[tokens, model_dim]`. A slot whose id is outside the experts is padding, and adds nothing.

    Args:
        a: bf16 `[tokens, top_k, inter_dim]`, in token order.
        weights: Of shape `(experts, model_dim, inter_dim)`.
        topk_ids: int32 or int64 `[tokens, top_k]`.
        topk_weights: `[tokens, top_k]`, or None for 1.
        bias: `[experts, model_dim]`.
        sorting: `moe_sort` of these ids, if it was made already. Its ids are then the ones used.
        deterministic: Rules out atomics, so that the result repeats bit for bit.
        routing: `uniform` or `skewed`: which family's winners to use.
    """
    if is_traced():
        parts, flat = traced.tensors_of(sorting), traced.flatten(weights)
        return _node(a, topk_ids, topk_weights, bias, parts, deterministic, routing, *flat)  # type: ignore[no-any-return]
    expect_tensor("a", a, ("tokens", "top_k", "inter_dim"), (torch.bfloat16,))
    (tokens, top_k, _), device = a.shape, a.device
    families.expect_weights("weights", weights, bias, device)
    experts, n, k = weights.shape
    expect_tensor("a", a, (tokens, top_k, k), (torch.bfloat16,))
    expect_tensor("topk_ids", topk_ids, (tokens, top_k), INDICES, device)
    if topk_weights is not None:
        expect_tensor("topk_weights", topk_weights, (tokens, top_k), FLOATS, device)
    DETERMINISTIC.check(deterministic)
    sorting = sorting_for(topk_ids, experts, sorting, routing)
    out = empty(a, tokens, n, torch.bfloat16)
    if tokens:
        OP.dispatch(
            a.contiguous(), weights.codes, weights.scales, weights.form, dense(bias),
            sorting.topk_ids, sorting.order, sorting.tiles, dense(topk_weights), out,
            tokens=tokens, model_dim=n, inter_dim=k, experts=experts, top_k=top_k, layout=weights.layout,
            routing=routing, deterministic=deterministic,
        )  # fmt: skip
    return out


def _run_node(a: Tensor, ids: Tensor, topk_weights: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
    (parts, deterministic, routing), weights = rest[:3], traced.unflatten(*rest[3:])
    sorting = sorting_from(parts, weights.shape[0])
    return moe_stage2(a, weights, ids, topk_weights, bias, sorting, deterministic=deterministic, routing=routing)


_node = opaque(
    "moe_stage2(Tensor a, Tensor topk_ids, Tensor? topk_weights, Tensor? bias, Tensor[] sorting, bool deterministic,"
    f" str routing, {traced.WEIGHTS}) -> Tensor",
    _run_node,
    lambda a, *rest: a.new_empty((a.shape[0], traced.unflatten(*rest[6:]).form.n)),
)


def _inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    tokens, top_k, n, k = shape["tokens"], shape["top_k"], shape["model_dim"], shape["inter_dim"]
    return {
        "a": new.normal((tokens, top_k, k), torch.bfloat16, std=k**-0.5 / families.WEIGHT_RMS),
        **families.shared_inputs(shape, new, n, k),
        "topk_weights": new.normal((tokens, top_k), torch.float32).softmax(1),
        "out": new.output((tokens, n), torch.bfloat16),
    }


def _reference(a: Tensor, topk_ids: Tensor, topk_weights: Tensor, out: Tensor, **shared: Any) -> dict[str, Tensor]:
    products = eager.reference_products(Operands(a, **shared, top_k=topk_ids.shape[1]), topk_ids)
    return {"out": combined(products, topk_ids, topk_weights, len(shared["codes"]))}


def _tolerance(shape: Shape) -> Tolerance:
    # Parts in bf16 are rounded once each before the sum is. With atomics, every partial sum is rounded too.
    return Tolerance(worst=2**-5, rms=2**-8) if shape["deterministic"] else Tolerance(worst=2**-4, rms=2**-7)


DETERMINISTIC = Field("deterministic", default=False)
OP = STAGE_OPS[2] = Op(
    name="moe_stage2",
    summary="A mixture of experts' down projection: bf16 [tokens, top_k, inter_dim] x MXFP4, summed over the slots.",
    fields=[*families.FIELDS, DETERMINISTIC],
    requires=f"{families.REQUIRES} and inter_dim % 32 == 0 and (layout != 'aiter_gate_up' or model_dim % 32 == 0)",
    variants=VARIANTS,
    # With many tokens, parts in fp32 would double the scratch memory and its traffic.
    defaults=[
        replace(d, config={**d.config, "combine": "reduce_bf16"}) if d.config.get("block_m") == 128 else d
        for d in DEFAULTS
    ],
    inputs=_inputs,
    reference=_reference,
    baseline="unfused PyTorch",
    tolerance=_tolerance,
    cold=["codes", "scales"],
    cold_share=families.active_share,
    examples=families.EXAMPLES,
)
