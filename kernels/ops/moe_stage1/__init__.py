"""A mixture of experts' gate and up projection, bf16 x MXFP4, with the activation fused."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelpick.core.errors import InputError
from kernelpick.core.spec.fields import Field
from kernelpick.kernels.authoring.arguments import INDICES, dense, expect_tensor
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.op import Op, Shape, Variant
from kernelpick.kernels.authoring.tolerance import Tolerance
from kernelpick.kernels.ops.moe_sort import Sorting, sorting_for, sorting_from
from kernelpick.kernels.runtime.tracing import is_traced, opaque
from kernelpick.kernels.shared.activation import ACTIVATIONS, activate, limit_for
from kernelpick.kernels.shared.experts import eager, families, traced
from kernelpick.kernels.shared.experts.defaults import DEFAULTS
from kernelpick.kernels.shared.experts.tiles import Config, Operands, launch_tiles, triton_variants
from kernelpick.kernels.shared.mxfp4.layouts import Form
from kernelpick.kernels.shared.mxfp4.weights import STAGE_OPS, Mxfp4Weights

__all__ = ["moe_stage1"]


def moe_stage1(
    x: Tensor,
    weights: Mxfp4Weights,
    topk_ids: Tensor,
    bias: Tensor | None = None,
    sorting: Sorting | None = None,
    *,
    activation: str = "silu",
    limit: float | None = None,
    routing: str = "uniform",
) -> Tensor:
    """`out[t, s] = activation(gate, up)`, where `gate, up = weights[e] @ x[t] + bias[e]` and `e = topk_ids[t, s]`.

    Works in fp32 and gives bf16 `[tokens, top_k, inter_dim]`, zero where an id is outside the experts.

    Args:
        x: bf16 `[tokens, model_dim]`.
        weights: Of shape `(experts, 2 * inter_dim, model_dim)`.
        topk_ids: int32 or int64 `[tokens, top_k]`.
        bias: `[experts, 2 * inter_dim]`, in the order that the weights' rows were given.
        sorting: `moe_sort` of these ids, if it was made already. Its ids are then the ones used.
        activation: `silu`, `step3`, `gpt_oss` or `situ`.
        limit: The clamp of `step3` (by default none) or of `gpt_oss` (by default 7). Zero or less is none.
        routing: `uniform` or `skewed`: which family's winners to use.
    """
    if is_traced():
        parts = traced.tensors_of(sorting)
        return _node(x, topk_ids, bias, parts, activation, limit, routing, *traced.flatten(weights))  # type: ignore[no-any-return]
    clamp = check_stage1(x, weights, bias, activation, limit)
    tokens, (experts, n, k) = len(x), weights.shape
    expect_tensor("topk_ids", topk_ids, (tokens, "top_k"), INDICES, x.device)
    top_k = topk_ids.shape[1]
    sorting = sorting_for(topk_ids, experts, sorting, routing)
    out = x.new_empty((tokens, top_k, n // 2))
    if tokens:
        OP.dispatch(
            x.contiguous(), weights.codes, weights.scales, weights.form, dense(bias),
            sorting.topk_ids, sorting.order, sorting.tiles, activation, clamp, out,
            tokens=tokens, model_dim=k, inter_dim=n // 2, experts=experts, top_k=top_k, layout=weights.layout,
            routing=routing, activation=activation,
        )  # fmt: skip
    return out


def _run_node(x: Tensor, ids: Tensor, bias: Tensor | None, parts: list[Tensor], *rest: Any) -> Tensor:
    (activation, limit, routing), weights = rest[:3], traced.unflatten(*rest[3:])
    sorting = sorting_from(parts, weights.shape[0])
    return moe_stage1(x, weights, ids, bias, sorting, activation=activation, limit=limit, routing=routing)


_node = opaque(
    "moe_stage1(Tensor x, Tensor topk_ids, Tensor? bias, Tensor[] sorting, str activation, float? limit, str routing,"
    f" {traced.WEIGHTS}) -> Tensor",
    _run_node,
    lambda x, ids, *rest: x.new_empty((*ids.shape, traced.unflatten(*rest[5:]).form.n // 2)),
)


def check_stage1(
    x: Tensor, weights: Mxfp4Weights, bias: Tensor | None, activation: str, limit: float | None, name: str = "weights"
) -> float:
    """Refuses bad arguments, and gives the limit as the kernels take it."""
    expect_tensor("x", x, ("tokens", "model_dim"), (torch.bfloat16,))
    families.expect_weights(name, weights, bias, x.device)
    expect_tensor("x", x, ("tokens", weights.form.k), (torch.bfloat16,))
    if weights.form.n % 2:
        raise InputError(f"stage 1 needs as many gate rows as up rows, so an even n; got {weights}")
    ACTIVATION.check(activation)
    return limit_for(activation, limit)


def _triton(
    method: str, config: Config, x: Tensor, codes: Tensor, scales: Tensor, form: Form, bias: Tensor | None,
    topk_ids: Tensor, order: Tensor, tiles: Tensor, activation: str, limit: float, out: Tensor,
) -> None:  # fmt: skip
    operands = Operands(x, codes, scales, form, bias, order, tiles, topk_ids.shape[1])
    launch_tiles(method, config, operands, out, None, activation, limit)


def _activated(products: Tensor, form: Form, topk_ids: Tensor, activation: str, limit: float) -> Tensor:
    gate, up = (products[:, 0::2], products[:, 1::2]) if form.interleaved else products.chunk(2, dim=1)
    return activate(activation, gate, up, limit).view(*topk_ids.shape, -1)


def _torch(
    config: Config, x: Tensor, codes: Tensor, scales: Tensor, form: Form, bias: Tensor | None,
    topk_ids: Tensor, order: Tensor, tiles: Tensor, activation: str, limit: float, out: Tensor,
) -> None:  # fmt: skip
    operands = Operands(x, codes, scales, form, bias, order, tiles, topk_ids.shape[1])
    out.copy_(_activated(eager.products(operands), form, topk_ids, activation, limit))


def _inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    tokens, inter_dim, k, activation = shape["tokens"], shape["inter_dim"], shape["model_dim"], shape["activation"]
    return {
        # Large enough that some gates and ups reach the limit.
        "x": new.normal((tokens, k), torch.bfloat16, std=4 * k**-0.5 / families.WEIGHT_RMS),
        **families.shared_inputs(shape, new, 2 * inter_dim, k),
        "activation": activation,
        "limit": limit_for(activation, 5.0 if activation == "step3" else None),
        "out": new.output((tokens, shape["top_k"], inter_dim), torch.bfloat16),
    }


def _reference(
    x: Tensor, topk_ids: Tensor, activation: str, limit: float, out: Tensor, **shared: Any
) -> dict[str, Tensor]:
    products = eager.reference_products(Operands(x, **shared, top_k=topk_ids.shape[1]), topk_ids)
    return {"out": _activated(products, shared["form"], topk_ids, activation, limit)}


ACTIVATION = Field("activation", default="silu", choices=list(ACTIVATIONS))
OP = STAGE_OPS[1] = Op(
    name="moe_stage1",
    summary="A mixture of experts' gate and up projection: bf16 [tokens, model_dim] x MXFP4, with the activation.",
    fields=[*families.FIELDS, ACTIVATION],
    requires=f"{families.REQUIRES} and model_dim % 32 == 0 and (layout != 'aiter_gate_up' or inter_dim % 16 == 0)",
    variants=[
        *triton_variants(_triton, space={}, supports="True", search="num_stages <= cdiv(model_dim, block_k) + 1"),
        Variant("torch", _torch),
    ],
    defaults=DEFAULTS,
    inputs=_inputs,
    reference=_reference,
    baseline="unfused PyTorch",
    tolerance=lambda shape: Tolerance(worst=2**-7, rms=2**-8),
    cold=["codes", "scales"],
    cold_share=families.active_share,
    examples=[shape | {"activation": ACTIVATIONS[i % 4]} for i, shape in enumerate(families.EXAMPLES)],
)
