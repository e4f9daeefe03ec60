"""bf16 and block-FP8 experts. They keep their weights as they are, so each size goes its own way.

A softmax over the top k is ours too, in one launch with the sorting. Any other routing stays vLLM's.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

from kernelpick.core.spec.rules import parse_rule
from kernelpick.engines.plugin.calls import is_ours, shape_of
from kernelpick.engines.plugin.layer import Layer
from kernelpick.engines.plugin.ops.stored_experts import Routed, parts_of, run_experts
from kernelpick.engines.vllm.layers.experts import objection
from kernelpick.engines.vllm.ops.stock_fp8 import read_experts
from kernelpick.engines.vllm.ops.stored_experts import OP
from kernelpick.engines.vllm.releases import VLLM
from kernelpick.kernels.ops.moe_route import moe_route
from kernelpick.kernels.ops.moe_sort import Sorting


def describe(router: Any, layer: Any, config: Any) -> Layer:
    if isinstance(fields := read_experts(layer), str):
        return Layer("experts", why=fields)
    moe, method, top_k = layer.moe_config, layer.quant_method, layer.moe_config.experts_per_token
    is_softmax = type(router) is FusedTopKRouter and router.scoring_func == "softmax" and router.renormalize
    routes = bool(is_softmax and moe.ep_size == 1 and moe.router_logits_dtype == torch.bfloat16)
    fields |= {"top_k": top_k, "expert_ranks": moe.ep_size, "softmax_topk": routes}
    if why := objection(layer, config):
        return Layer("experts", why=why)
    if not parse_rule(OP.requires).holds(fields):
        return Layer("experts", why="its sizes are not whole blocks")
    # vLLM sizes its scratch memory for good in a first step of the largest batch, so that size stays its own.
    family, stock_apply, most = VLLM.family(OP, **fields), method.apply, moe.max_num_tokens - 1
    pending: list[Sorting] = []  # vLLM passes only the ids and their weights from the router to the experts.

    def serves(x: Tensor) -> bool:
        return (tokens := x.shape[0]) <= most and is_ours(OP, x.get_device(), shape_of(family, tokens))

    def our_route(logits: Tensor) -> tuple[Tensor, Tensor]:
        sorting, weights = moe_route(logits, top_k)
        pending[:] = [sorting]
        return weights, sorting.topk_ids

    def our_experts(x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        held = method.moe_kernel.fused_experts  # A reload makes a new one.
        weights = (layer.w13_weight, held.w1_scale, layer.w2_weight, held.w2_scale)
        call = Routed(x, *weights, topk_ids, topk_weights, layer._expert_map, str(family["x_scale"]))
        return run_experts(call, pending.pop() if pending and pending[0].topk_ids is topk_ids else None)

    def route(x: Tensor, logits: Tensor, *rest: Any, **named: Any) -> Any:
        return our_route(logits) if serves(x) else FusedTopKRouter._compute_routing(router, x, logits, *rest, **named)

    def apply(layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *rest: Any, **named: Any) -> Any:
        if serves(x):
            return our_experts(x, topk_weights, topk_ids)
        return stock_apply(layer, x, topk_weights, topk_ids, *rest, **named)

    def rehearse(tokens: int) -> None:
        x = layer.w2_weight.new_zeros((tokens, family["model_dim"]), dtype=torch.bfloat16)
        given = (x.new_zeros((tokens, top_k), dtype=dtype) for dtype in (torch.float32, torch.int32))
        our_experts(x, *(our_route(x.new_zeros(tokens, moe.num_experts)) if routes else given))

    def take() -> None:
        rehearse(1)  # If no kernel of ours builds here, the layer is still vLLM's.
        method.apply = apply
        if routes:
            router._compute_routing = route

    return Layer("experts", OP, family, most, parts=parts_of(family), take=take, rehearse=rehearse)
