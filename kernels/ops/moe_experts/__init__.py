"""The sorting and both stages as one choice, so that AITER's `fused_moe` can compete with the three tuned ops.

`kernels.moe_experts` comes here for the calls that AITER could take. Every id is an expert, and a token's ids differ.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.op import Default
from kernelpick.kernels.authoring.arguments import dense
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.launch import empty
from kernelpick.kernels.authoring.op import Op, Shape
from kernelpick.kernels.authoring.tolerance import Tolerance
from kernelpick.kernels.ops.moe_experts.variants import VARIANTS, form_of
from kernelpick.kernels.ops.moe_stage2.variants import combined
from kernelpick.kernels.runtime.tracing import is_traced, opaque
from kernelpick.kernels.shared.activation import activate, limit_for
from kernelpick.kernels.shared.experts import eager, families
from kernelpick.kernels.shared.experts.routing import ROUTING
from kernelpick.kernels.shared.experts.tiles import Operands
from kernelpick.kernels.shared.mxfp4.weights import Mxfp4Weights

__all__: list[str] = []

_ACTIVATIONS = ("gpt_oss", "situ")


def is_whole(gate_up: Mxfp4Weights, down: Mxfp4Weights, activation: str) -> bool:
    """Whether these are a family of this op: what AITER computes with bf16 activations, unpadded and in its layout."""
    first, second = gate_up.form, down.form
    return (
        first.layout == second.layout == "aiter"
        and activation in _ACTIVATIONS
        and not first.interleaved
        and first.k == second.n
        and first.k % 128 == second.k % 128 == 0
    )


def whole(
    x: Tensor, gate_up: Mxfp4Weights, down: Mxfp4Weights, gate_up_bias: Tensor | None, down_bias: Tensor | None,
    topk_ids: Tensor, topk_weights: Tensor, activation: str, routing: str,
) -> Tensor:  # fmt: skip
    """For arguments that are checked already, with both biases or neither."""
    arguments = (x, gate_up.codes, gate_up.scales, gate_up_bias, down.codes, down.scales, down_bias)
    return (_node if is_traced() else _run)(*arguments, topk_ids, topk_weights, activation, routing)


def _run(
    x: Tensor, up_codes: Tensor, up_scales: Tensor, up_bias: Tensor | None,
    down_codes: Tensor, down_scales: Tensor, down_bias: Tensor | None,
    topk_ids: Tensor, topk_weights: Tensor, activation: str, routing: str,
) -> Tensor:  # fmt: skip
    (tokens, top_k), (experts, model_dim, half) = topk_ids.shape, down_codes.shape
    out = empty(x, tokens, model_dim, torch.bfloat16)
    if tokens:
        OP.dispatch(
            x.contiguous(), up_codes, up_scales, dense(up_bias), down_codes, down_scales, dense(down_bias),
            topk_ids.contiguous(), topk_weights.contiguous(), activation, routing, out,
            tokens=tokens, model_dim=model_dim, inter_dim=2 * half, experts=experts, top_k=top_k,
            activation=activation, bias=up_bias is not None, routing=routing,
        )  # fmt: skip
    return out


_node = opaque(
    "moe_experts(Tensor x, Tensor up_codes, Tensor up_scales, Tensor? up_bias, Tensor down_codes, Tensor down_scales,"
    " Tensor? down_bias, Tensor topk_ids, Tensor topk_weights, str activation, str routing) -> Tensor",
    _run,
    lambda x, *_: x.new_empty(x.shape),
)


def _inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    tokens, model_dim, inter_dim = shape["tokens"], shape["model_dim"], shape["inter_dim"]
    x = new.normal((tokens, model_dim), torch.bfloat16, std=4 * model_dim**-0.5 / families.WEIGHT_RMS)
    up, down = (
        families.shared_inputs({**shape, "layout": "aiter"}, new, n, k)
        for n, k in ((2 * inter_dim, model_dim), (model_dim, inter_dim))
    )
    topk_ids = up["topk_ids"]
    if new.edge_cases:  # One expert gets every token, and most get none. The stages' own cases have padding.
        topk_ids = (shape["experts"] - 1 - torch.arange(shape["top_k"], device=new.device)).int().repeat(tokens, 1)
    return {
        "x": x,
        "up_codes": up["codes"],
        "up_scales": up["scales"],
        "up_bias": up["bias"] if shape["bias"] else None,
        "down_codes": down["codes"],
        "down_scales": down["scales"],
        # On the scale of the products, so that leaving it out would fail the check.
        "down_bias": down["bias"] * inter_dim**0.5 if shape["bias"] else None,
        "topk_ids": topk_ids,
        "topk_weights": new.normal(topk_ids.shape, torch.float32).softmax(1),
        "activation": shape["activation"],
        "routing": shape["routing"],
        "out": new.output((tokens, model_dim), torch.bfloat16),
    }


def _reference(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, activation: str, **rest: Any) -> dict[str, Tensor]:
    def products(stage: str, rows: Tensor) -> Tensor:
        codes, scales, bias = (rest[f"{stage}_{part}"] for part in ("codes", "scales", "bias"))
        # The reference reads no sorting.
        operands = Operands(rows, codes, scales, form_of(codes), bias, topk_ids, topk_ids, topk_ids.shape[1])
        return eager.reference_products(operands, topk_ids)

    gate, up = products("up", x).chunk(2, dim=1)
    down = products("down", activate(activation, gate, up, limit_for(activation, None)))
    return {"out": combined(down, topk_ids, topk_weights, len(rest["down_codes"]))}


OP = Op(
    name="moe_experts",
    summary="A mixture of experts after its routing, on MXFP4 weights in AITER's layout: our three ops, or AITER's.",
    fields=[
        *map(Field, ("model_dim", "inter_dim", "experts", "top_k")),
        Field("activation", default="gpt_oss", choices=list(_ACTIVATIONS)),
        Field("bias", default=False),
        ROUTING,
    ],
    requires=f"{families.REQUIRES} and model_dim % 128 == 0 and inter_dim % 128 == 0",
    variants=VARIANTS,
    defaults=[Default("stages", {})],
    inputs=_inputs,
    reference=_reference,
    parts=["moe_sort", "moe_stage1", "moe_stage2"],
    # Twice stage 2's, since the activations are rounded to bf16 before it. Activations in fp8 are well outside.
    tolerance=lambda shape: Tolerance(worst=2**-3, rms=2**-6),
    cold=["up_codes", "up_scales", "down_codes", "down_scales"],
    cold_share=lambda topk_ids, up_codes, **_: families.active_share(topk_ids, up_codes),
    examples=[
        {"tokens": 1, "model_dim": 512, "inter_dim": 256, "experts": 8, "top_k": 2, "bias": True},
        {"tokens": 37, "model_dim": 512, "inter_dim": 384, "experts": 8, "top_k": 3, "activation": "situ"},
    ],
)
