"""The tensors that vLLM's kernel is tuned on, and what it should make of them.

One config serves both of a layer's projections, so a call is both launches. What lies between them does not depend
on the config: the pairs come sorted for every row tile, and the second projection has an input of its own.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelpick.engines.vllm.triton_moe.fields import SCALE_BLOCK
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.launch import cdiv
from kernelpick.kernels.authoring.op import Shape
from kernelpick.kernels.runtime import hardware
from kernelpick.kernels.shared.experts.routing import draw_ids

ROW_TILES = (8, 16, 32, 64, 128, 256)
_CODE_RMS = 48.0
_MINUS_ZERO = 0x80  # In gfx942's FP8 that is NaN.


def fp8_on(arch: str) -> torch.dtype:
    return torch.float8_e4m3fnuz if arch.startswith("gfx94") else torch.float8_e4m3fn


def sorted_length(pairs: int, experts: int, tile: int) -> int:
    """As vLLM sizes its sorting. The kernel's grid follows from it."""
    return min(pairs * tile, pairs + experts * (tile - 1))


def sort_for_tiles(topk_ids: Tensor, experts: int, all_experts: int) -> dict[str, Tensor]:
    """A row for each of `ROW_TILES`, in vLLM's form: each expert's pairs, filled up to whole tiles.

    The pairs with an id of -1 are another rank's. They come last, and the kernel writes zeros for them.
    A row of `totals` has the sorting's length at 0, and at 4 the length with a tile for each pair.
    """
    pairs = topk_ids.numel()
    # Rows of whole 16 bytes, since Triton compiles for a pointer's alignment.
    width = 4 * cdiv(sorted_length(pairs, all_experts, ROW_TILES[-1]), 4)
    most_tiles = 4 * cdiv(cdiv(sorted_length(pairs, all_experts, ROW_TILES[0]), ROW_TILES[0]), 4)
    order = topk_ids.new_empty((len(ROW_TILES), width))
    owners, totals = topk_ids.new_empty((len(ROW_TILES), most_tiles)), topk_ids.new_empty((len(ROW_TILES), 8))
    if not topk_ids.is_meta:
        ids = topk_ids.flatten().long()
        groups, places = ids.where(ids >= 0, experts).sort(stable=True)
        counts, tiles = torch.bincount(groups, minlength=experts + 1), ids.new_tensor(ROW_TILES)[:, None]
        padded = -(counts // -tiles) * tiles
        ends, gaps = padded.cumsum(1), padded - counts
        slots = torch.arange(pairs, device=ids.device) + (gaps.cumsum(1) - gaps)[:, groups]
        order.fill_(pairs).scatter_(1, slots, places.int().expand_as(slots))
        found = torch.searchsorted(ends, torch.arange(most_tiles, device=ids.device) * tiles, right=True)
        owners.copy_(found.where(found < experts, -1))
        totals[:, :4], totals[:, 4:] = ends[:, -1:], pairs * tiles
    return {"order": order, "owners": owners, "totals": totals}


def _operand(name: str, size: tuple[int, ...], std: float, dtype: str, new: Inputs) -> dict[str, Tensor | None]:
    """FP8 is held as bytes that are valid in both of its formats, since inputs are made without knowing the target."""
    if dtype == "bf16":
        return {name: new.normal(size, torch.bfloat16, std), f"{name}_scale": None}
    *rows, width = size
    if len(rows) == 2:
        rows[1] //= SCALE_BLOCK
    codes, scale = new.empty(size, torch.uint8), new.empty((*rows, width // SCALE_BLOCK), torch.float32)
    if new.generator is not None:
        codes = new.normal(size, torch.float32, _CODE_RMS).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        codes.masked_fill_(codes == _MINUS_ZERO, 0)
        scale.uniform_(0.5 * std / _CODE_RMS, 1.5 * std / _CODE_RMS, generator=new.generator)
    return {name: codes, f"{name}_scale": scale}


def routing(shape: Shape, new: Inputs) -> dict[str, Any]:
    experts, all_experts = shape["experts"], shape["experts"] * shape["expert_ranks"]
    ids = draw_ids({**shape, "experts": all_experts}, new)
    weights = new.normal(ids.shape, torch.float32)
    if new.generator is not None:
        if shape["top_k"] == all_experts:  # vLLM's sorting has no room for padding beside every expert.
            ids.copy_(torch.arange(all_experts))
        # This is the last rank, whose last expert gets every token among the edge cases.
        ids, weights = ids - (all_experts - experts), weights.softmax(1)
        ids = ids.where((ids >= 0) & (ids < experts), -1)
    return {"topk_ids": ids, "topk_weights": weights, **sort_for_tiles(ids, experts, all_experts)}


def inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    tokens, top_k, experts = shape["tokens"], shape["top_k"], shape["experts"]
    k, n, dtype = shape["model_dim"], shape["inter_dim"], shape["dtype"]
    return {
        "shape": shape,
        **routing(shape, new),
        **_operand("x", (tokens, k), 1.0, dtype, new),
        **_operand("w1", (experts, 2 * n, k), k**-0.5, dtype, new),
        **_operand("h", (tokens * top_k, n), 1.0, dtype, new),
        **_operand("w2", (experts, k, n), n**-0.5, dtype, new),
        "up": new.output((tokens, top_k, 2 * n), torch.bfloat16),
        "down": new.output((tokens, top_k, k), torch.bfloat16),
    }


def inputs_of_own_pairs(shape: Shape, new: Inputs) -> dict[str, Any]:
    """The sorting ends before the other ranks' pairs, whose results are then never written."""
    given = inputs(shape, new)
    if shape["expert_ranks"] > 1 and new.generator is not None:
        others, tiles = given["topk_ids"] < 0, given["totals"].new_tensor(ROW_TILES)[:, None]
        given["totals"][:, :4] += int(others.sum()) // -tiles * tiles
        given["up"][others] = given["down"][others] = 0
    return given


def _values(codes: Tensor, scale: Tensor | None) -> Tensor:
    if scale is None:
        return codes.float()
    values = codes.view(fp8_on(hardware.target_of(codes.get_device()).arch)).float()
    blocks = values.view(scale.shape[0], -1, scale.shape[1], SCALE_BLOCK)
    return (blocks * scale[:, None, :, None]).view(codes.shape)


def reference(topk_ids: Tensor, topk_weights: Tensor, **given: Any) -> dict[str, Tensor]:
    """In fp32. `up[t, s] = w1[e] @ x[t]` and `down[t, s] = topk_weights[t, s] * w2[e] @ h[t, s]`."""
    ids, places = topk_ids.flatten().sort()
    experts, counts = (found.tolist() for found in ids.unique_consecutive(return_counts=True))
    wanted = {}
    for out, a, w, sources in (("up", "x", "w1", places // topk_ids.shape[1]), ("down", "h", "w2", places)):
        rows, scales = _values(given[a], given[f"{a}_scale"])[sources], given[f"{w}_scale"]
        products = rows.new_zeros((len(ids), given[w].shape[1]))
        for expert, own, product in zip(experts, rows.split(counts), products.split(counts), strict=True):
            if expert >= 0:
                torch.mm(own, _values(given[w][expert], None if scales is None else scales[expert]).T, out=product)
        wanted[out] = torch.empty_like(products).index_copy_(0, places, products).view(given[out].shape)
    wanted["down"] *= topk_weights[..., None]
    return wanted


def active_share(topk_ids: Tensor, w1: Tensor, **_: Any) -> float:
    return len(topk_ids[topk_ids >= 0].unique()) / len(w1)
