"""The whole mixture's variants."""

from __future__ import annotations

from torch import Tensor

from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.ops.moe_sort import OP as SORT
from kernelpick.kernels.ops.moe_stage1 import OP as STAGE1
from kernelpick.kernels.ops.moe_stage2 import OP as STAGE2
from kernelpick.kernels.shared.activation import limit_for
from kernelpick.kernels.shared.aiter import Config, moe
from kernelpick.kernels.shared.experts.sorting import empty_sorting
from kernelpick.kernels.shared.mxfp4.layouts import Form


def form_of(codes: Tensor) -> Form:
    return Form("aiter", codes.shape[1], 2 * codes.shape[2])


def _stages(
    config: Config, x: Tensor, up_codes: Tensor, up_scales: Tensor, up_bias: Tensor | None,
    down_codes: Tensor, down_scales: Tensor, down_bias: Tensor | None,
    topk_ids: Tensor, topk_weights: Tensor, activation: str, routing: str, out: Tensor,
) -> None:  # fmt: skip
    """Each op runs what this process's resolver serves for it."""
    (tokens, top_k), experts, down = topk_ids.shape, len(up_codes), form_of(down_codes)
    routed = {"tokens": tokens, "experts": experts, "top_k": top_k, "routing": routing}
    shape = routed | {"model_dim": down.n, "inter_dim": down.k, "layout": down.layout}
    order, tiles = empty_sorting(topk_ids, experts)
    SORT.dispatch(topk_ids, order, tiles, experts, **routed)
    a = x.new_empty((tokens, top_k, down.k))
    STAGE1.dispatch(
        x, up_codes, up_scales, form_of(up_codes), up_bias, topk_ids, order, tiles,
        activation, limit_for(activation, None), a, **shape, activation=activation,
    )  # fmt: skip
    STAGE2.dispatch(
        a, down_codes, down_scales, down, down_bias, topk_ids, order, tiles, topk_weights, out,
        **shape, deterministic=False,
    )  # fmt: skip


VARIANTS = [Variant("stages", _stages), *moe.VARIANTS]
