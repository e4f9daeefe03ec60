"""The variants of `moe_up`. Those in Triton run stage 2's tiles, which have no activation."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelpick.core.spec.op import Default
from kernelpick.kernels.authoring.launch import cdiv, workspace
from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.ops.moe_up.device import activate_rows, spread_rows
from kernelpick.kernels.shared.experts import eager
from kernelpick.kernels.shared.experts.tiles import Config, Operands, launch_tiles, triton_variants
from kernelpick.kernels.shared.mxfp4.layouts import Form

_BLOCK = 512


def _triton(
    method: str, config: Config, x: Tensor, codes: Tensor, scales: Tensor, form: Form, bias: Tensor | None,
    topk_ids: Tensor, order: Tensor, tiles: Tensor, activation: str, limit: float, out: Tensor,
) -> None:  # fmt: skip
    pairs, (top_k, width) = len(order), out.shape[1:]
    rows, products = workspace(x, (pairs, form.k), torch.bfloat16), workspace(x, (pairs, form.n), torch.float32)
    spread_rows((pairs, cdiv(form.k, _BLOCK), 1), x, rows, K=form.k, TOP_K=top_k, BLOCK=_BLOCK, num_warps=2)
    launch_tiles(method, config, Operands(rows, codes, scales, form, bias, order, tiles, top_k), products)
    activate_rows(
        (pairs, cdiv(width, _BLOCK), 1), products, topk_ids, out, limit,
        E=len(codes), WIDTH=width, GATED=activation != "relu2", INTERLEAVED=form.interleaved, BLOCK=_BLOCK, num_warps=2,
    )  # fmt: skip


def activated(products: Tensor, form: Form, topk_ids: Tensor, activation: str, limit: float) -> Tensor:
    if activation == "relu2":
        return products.relu().square().view(*topk_ids.shape, -1)
    gate, up = (products[:, 0::2], products[:, 1::2]) if form.interleaved else products.chunk(2, dim=1)
    return (torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)).view(*topk_ids.shape, -1)


def _torch(
    config: Config, x: Tensor, codes: Tensor, scales: Tensor, form: Form, bias: Tensor | None,
    topk_ids: Tensor, order: Tensor, tiles: Tensor, activation: str, limit: float, out: Tensor,
) -> None:  # fmt: skip
    operands = Operands(x, codes, scales, form, bias, order, tiles, topk_ids.shape[1])
    out.copy_(activated(eager.products(operands), form, topk_ids, activation, limit))


VARIANTS = [
    *triton_variants(_triton, space={}, supports="True", search="num_stages <= cdiv(model_dim, block_k) + 1"),
    Variant("torch", _torch),
]
DEFAULTS = [
    Default("bit_planes", {"block_n": 128, "num_stages": 3}),
    Default("scaled_dot", {"block_k": 256}, "arch == 'gfx950'"),
    Default("software", {}),
    Default("torch", {}),
]
