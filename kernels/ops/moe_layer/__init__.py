"""A whole mixture of experts, from the tuned ops. Nothing here waits for the device, so a graph can capture it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelpick.core.errors import InputError
from kernelpick.core.spec.fields import Field
from kernelpick.kernels.authoring.arguments import FLOATS, INDICES, expect_size, expect_tensor
from kernelpick.kernels.ops.moe_experts import is_whole, whole
from kernelpick.kernels.ops.moe_products import check_weights, run_stages
from kernelpick.kernels.ops.moe_sort import moe_sort
from kernelpick.kernels.ops.moe_stage1 import ACTIVATION, check_stage1, moe_stage1
from kernelpick.kernels.ops.moe_stage2 import DETERMINISTIC, moe_stage2
from kernelpick.kernels.ops.moe_up import ACTIVATION as UNFUSED
from kernelpick.kernels.ops.moe_up import check_up, moe_up, rows_per_column
from kernelpick.kernels.ops.router_projection import router_projection
from kernelpick.kernels.ops.softmax_topk import softmax_topk
from kernelpick.kernels.shared.activation import ACTIVATIONS, limit_for
from kernelpick.kernels.shared.experts.families import expect_weights
from kernelpick.kernels.shared.experts.routing import ROUTING
from kernelpick.kernels.shared.mxfp4.weights import Mxfp4Weights
from kernelpick.kernels.shared.selection import MAX_TOP_K

__all__ = ["moe_experts", "moe_layer"]

_Both = tuple[Tensor | None, Tensor | None]
_ACTIVATION = Field("activation", default="silu", choices=[*ACTIVATIONS, *UNFUSED.choices])


def moe_experts(
    x: Tensor,
    gate_up: Mxfp4Weights | Tensor,
    down: Mxfp4Weights | Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    deterministic: bool = False,
    routing: str = "uniform",
    padding: bool = True,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    pow2_scales: bool = False,
) -> Tensor:
    """Sorts once and runs both stages, for tokens that are routed already. The other arguments are the stages' own.

    Args:
        gate_up: MXFP4 weights; or a bf16 or FP8 tensor `[experts, 2 * inter_dim, model_dim]`, gate rows first. Tensors
            may have strided rows, take no bias, and never use atomics.
        down: Of the same kind, `[experts, model_dim, inter_dim]`.
        gate_up_scale: For FP8, an fp32 multiplier for each 128 x 128 weights; likewise `down_scale`. Each stage then
            quantises its input as `fp8_gemm` does, which also explains `pow2_scales`.
        padding: False promises that every id is an expert and that no token has one twice. That is not checked.
            It lets AITER's `fused_moe` serve the call, where that won.
    """
    scales, biases = (gate_up_scale, down_scale), (gate_up_bias, down_bias)
    clamp = _check(x, gate_up, down, scales, biases, activation, limit, deterministic)
    expect_tensor("topk_ids", topk_ids, (len(x), "top_k"), INDICES, x.device)
    if topk_weights is not None:
        expect_tensor("topk_weights", topk_weights, topk_ids.shape, FLOATS, x.device)
    if isinstance(gate_up, Tensor):
        assert isinstance(down, Tensor)
        rule = "pow2" if pow2_scales else "exact"  # torch 2.11 cannot trace a bool as an index.
        return run_stages(
            x, gate_up, scales[0], down, scales[1], topk_ids, topk_weights, rule, activation, clamp, routing
        )
    assert isinstance(down, Mxfp4Weights)
    if (
        not (padding or deterministic)
        and topk_weights is not None
        and (gate_up_bias is None) == (down_bias is None)
        and clamp == limit_for(activation, None)
        and is_whole(gate_up, down, activation)
    ):
        return whole(x, gate_up, down, gate_up_bias, down_bias, topk_ids, topk_weights, activation, routing)
    sorting = moe_sort(topk_ids, gate_up.shape[0], routing=routing)
    stage1 = moe_stage1 if activation in ACTIVATIONS else moe_up
    a = stage1(x, gate_up, topk_ids, gate_up_bias, sorting, activation=activation, limit=limit, routing=routing)
    return moe_stage2(a, down, topk_ids, topk_weights, down_bias, sorting, deterministic=deterministic, routing=routing)


def moe_layer(
    x: Tensor,
    router_weight: Tensor,
    gate_up: Mxfp4Weights | Tensor,
    down: Mxfp4Weights | Tensor,
    top_k: int,
    *,
    router_bias: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "gpt_oss",
    limit: float | None = None,
    deterministic: bool = False,
    routing: str = "uniform",
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    pow2_scales: bool = False,
) -> Tensor:
    """gpt-oss's block: the router's unrounded logits, `softmax_topk`, then `moe_experts`.

    Args:
        x: bf16 `[tokens, model_dim]`.
        router_weight: bf16 `[experts, model_dim]`.
    """
    _check(x, gate_up, down, (gate_up_scale, down_scale), (gate_up_bias, down_bias), activation, limit, deterministic)
    experts, _, model_dim = gate_up.shape
    expect_tensor("router_weight", router_weight, (experts, model_dim), (torch.bfloat16,), x.device)
    if router_bias is not None:
        expect_tensor("router_bias", router_bias, (experts,), FLOATS, x.device)
    expect_size("top_k", top_k, min(experts, MAX_TOP_K))
    ROUTING.check(routing)
    ids, weights = softmax_topk(router_projection(x, router_weight, round_to_bf16=False), top_k, router_bias)
    return moe_experts(
        x, gate_up, down, ids, weights, gate_up_bias=gate_up_bias, down_bias=down_bias,
        activation=activation, limit=limit, deterministic=deterministic, routing=routing, padding=False,
        gate_up_scale=gate_up_scale, down_scale=down_scale, pow2_scales=pow2_scales,
    )  # fmt: skip


def _check(
    x: Tensor, gate_up: Any, down: Any, scales: _Both, biases: _Both, activation: str, limit: float | None,
    deterministic: bool,
) -> float:  # fmt: skip
    """Refuses bad arguments, and gives the limit as the kernels take it."""
    _ACTIVATION.check(activation)
    DETERMINISTIC.check(deterministic)
    if isinstance(gate_up, Tensor) and gate_up.dtype != torch.uint8:
        check_weights(x, gate_up, scales[0], down, scales[1])
        ACTIVATION.check(activation)
        if biases[0] is not None or biases[1] is not None:
            raise InputError(f"{gate_up.dtype} experts take no bias; leave out gate_up_bias and down_bias")
        return limit_for(activation, limit)
    check = check_stage1 if activation in ACTIVATIONS else check_up
    clamp = check(x, gate_up, biases[0], activation, limit, "gate_up")
    if scales[0] is not None or scales[1] is not None:
        raise InputError("Mxfp4Weights hold their own scales; leave out gate_up_scale and down_scale")
    expect_weights("down", down, biases[1], gate_up.device)
    experts, width = gate_up.shape[0], gate_up.shape[1] // rows_per_column(activation)
    if (down.shape[0], down.shape[2]) != (experts, width):
        raise InputError(f"down must have shape ({experts}, n, {width}) to follow {gate_up}, got {down.shape}")
    return clamp
