"""Stage 2's variants."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelpick.kernels.authoring.launch import cdiv, workspace
from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.ops.moe_stage2.device import sum_slots, zero_rows
from kernelpick.kernels.shared import matmul
from kernelpick.kernels.shared.experts import eager
from kernelpick.kernels.shared.experts.tiles import Config, Operands, launch_tiles, triton_variants
from kernelpick.kernels.shared.mxfp4.layouts import Form

_BLOCK = 512
# Each atomic addition rounds to bf16, and the tolerance allows for this many.
MAX_ATOMIC_TERMS = 16


def _triton(
    method: str, config: Config, a: Tensor, codes: Tensor, scales: Tensor, form: Form, bias: Tensor | None,
    topk_ids: Tensor, order: Tensor, tiles: Tensor, topk_weights: Tensor | None, out: Tensor,
) -> None:  # fmt: skip
    (tokens, top_k), n, overlap = topk_ids.shape, form.n, "overlap_sum" in config
    operands, grid = Operands(a, codes, scales, form, bias, order, tiles, top_k), (tokens, cdiv(n, _BLOCK), 1)
    if config["combine"] == "atomic":
        zero_rows(grid, out, N=n, BLOCK=_BLOCK, OVERLAP=overlap, num_warps=2)
        launch_tiles(method, config, operands, out, topk_weights)
        return
    dtype = torch.float32 if config["combine"] == "reduce" else torch.bfloat16
    parts = workspace(out, (config["split_k"], len(order), n), dtype)
    launch_tiles(method, config, operands, parts, topk_weights)
    sum_slots(
        grid, parts, topk_ids, out, len(order),
        E=len(codes), N=n, TOP_K=top_k, SPLITS=config["split_k"], BLOCK=_BLOCK, OVERLAP=overlap,
        num_warps=4 if dtype == torch.float32 else 2, **({"launch_pdl": True} if overlap else {}),
    )  # fmt: skip


def combined(products: Tensor, topk_ids: Tensor, topk_weights: Tensor | None, experts: int) -> Tensor:
    """The weighted sum over each token's slots. A padding slot's weight may be anything."""
    slots = products.view(*topk_ids.shape, -1)
    if topk_weights is not None:
        slots = slots * topk_weights.detach().where((topk_ids >= 0) & (topk_ids < experts), 0).float()[..., None]
    return slots.sum(1)


def _torch(
    config: Config, a: Tensor, codes: Tensor, scales: Tensor, form: Form, bias: Tensor | None,
    topk_ids: Tensor, order: Tensor, tiles: Tensor, topk_weights: Tensor | None, out: Tensor,
) -> None:  # fmt: skip
    products = eager.products(Operands(a, codes, scales, form, bias, order, tiles, topk_ids.shape[1]))
    out.copy_(combined(products, topk_ids, topk_weights, len(codes)))


_STEPS = "cdiv(inter_dim, block_k * split_k)"
VARIANTS = [
    *triton_variants(
        _triton,
        space={"split_k": [1, 2, 3, 4], "combine": ["reduce", "reduce_bf16", "atomic"], **matmul.OVERLAP_SPACE},
        supports=f"(combine != 'atomic' or (not deterministic and split_k * top_k <= {MAX_ATOMIC_TERMS}))",
        # Split only to fill the GPU, with work for every split and stage. bf16 parts pay only where there are many.
        search=f"(split_k == 1 or {_STEPS} * block_k * (split_k - 1) < inter_dim) and num_stages <= {_STEPS} + 1"
        " and (split_k == 1 or split_k * tokens * top_k * cdiv(model_dim, block_n) <= 32 * max(units, 64))"
        " and (combine != 'reduce_bf16' or tokens * top_k >= 128)",
    ),
    Variant("torch", _torch),
]
