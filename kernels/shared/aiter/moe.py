"""AITER's `fused_moe`, whole: its own sorting, and the two stages that its tuned tables name."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.shared.aiter import ON_AMD, Config, call_into


def _fused(
    config: Config, x: Tensor, up_codes: Tensor, up_scales: Tensor, up_bias: Tensor | None,
    down_codes: Tensor, down_scales: Tensor, down_bias: Tensor | None,
    topk_ids: Tensor, topk_weights: Tensor, activation: str, routing: str, out: Tensor,
) -> None:  # fmt: skip
    from aiter import ActivationType, QuantType
    from aiter.fused_moe import fused_moe

    if activation == "situ":
        options = {"activation": ActivationType.Situv2, "beta": 4.0, "linear_beta": 25.0}
    else:
        options = {"activation": ActivationType.Swiglu}
    if up_bias is not None and down_bias is not None:
        options |= {"bias1": up_bias.float(), "bias2": down_bias.float()}
    call_into(
        out, "output", fused_moe, x, _codes(up_codes), _codes(down_codes), topk_weights.float(), topk_ids.int(),
        quant_type=QuantType.per_1x32, w1_scale=_scales(up_scales), w2_scale=_scales(down_scales), **options,
    )  # fmt: skip


def _codes(codes: Tensor) -> Tensor:
    view = codes.view(torch.float4_e2m1fn_x2)
    view.is_shuffled = True  # type: ignore[attr-defined]
    return view


def _scales(scales: Tensor) -> Tensor:
    return scales.flatten(0, 1).view(torch.float8_e8m0fnu)


VARIANTS = [
    Variant(
        "aiter",
        _fused,
        # From 256 tokens, gpt-oss's activations are quantised to MXFP4. Only its CK-Tile kernels take a bias,
        # and a build for gfx942 has none of those for FP4.
        supports=f"{ON_AMD} and (activation != 'gpt_oss' or (arch == 'gfx950' and tokens < 256))"
        " and (not bias or (activation == 'gpt_oss' and inter_dim % 256 == 0))",
        needs="aiter.fused_moe",
    )
]
