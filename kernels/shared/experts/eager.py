"""The grouped product in PyTorch: once as a variant, and once, without the sorting, as the reference."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelpick.kernels.shared.experts.sorting import BLOCKS, groups_of, tile_span
from kernelpick.kernels.shared.experts.tiles import Operands
from kernelpick.kernels.shared.mxfp4 import layouts

# How many values are worked on at a time. A CPU is fastest within its cache, and a GPU with few launches.
_CHUNK = {True: 2**27, False: 2**22}


def products(operands: Operands) -> Tensor:
    """fp32 `[pairs, n]`, zero for padding. On a GPU it never waits for the device, so it can be captured."""
    experts, pairs, form = len(operands.codes), len(operands.order), operands.form
    block = next((block for block in BLOCKS if block * experts >= 2 * pairs), BLOCKS[-1])
    first, count = tile_span(pairs, experts, block)
    entries = operands.tiles[first : first + count]
    if entries.is_cpu:
        entries = entries[entries != 0]
    lanes = torch.arange(block, device=entries.device)
    owners = entries >> 8 & 0xFFFFFF
    used = (lanes < (entries & 0xFF)[:, None]) & (owners < experts)[:, None]
    rows = operands.order[((entries >> 32)[:, None] + lanes).clamp(max=pairs - 1)].long().where(used, pairs)
    result = operands.x.new_zeros((pairs + 1, form.n), dtype=torch.float32)
    step = max(1, _CHUNK[entries.is_cuda] // (form.n * max(form.k, block)))
    for some, their_rows in zip(owners.clamp(max=experts - 1).split(step), rows.split(step), strict=True):
        _project(operands, some, their_rows, result)
    return result[:pairs]


def reference_products(operands: Operands, topk_ids: Tensor) -> Tensor:
    """As `products`, from the ids themselves."""
    experts, form = len(operands.codes), operands.form
    groups = groups_of(topk_ids, experts)
    counts = torch.bincount(groups, minlength=experts + 1)
    starts, by_expert = counts.cumsum(0) - counts, groups.argsort()
    # Busiest first, so that the experts of one batch have about as many pairs.
    sizes, busiest = counts[:experts].sort(descending=True)
    lengths = [size for size in sizes.tolist() if size]
    result = operands.x.new_zeros((len(groups) + 1, form.n), dtype=torch.float32)
    done = 0
    while done < len(lengths):
        step = max(1, _CHUNK[groups.is_cuda] // (form.n * max(form.k, lengths[done])))
        some, lanes = busiest[done : min(done + step, len(lengths))], torch.arange(lengths[done], device=groups.device)
        rows = by_expert[(starts[some, None] + lanes).clamp(max=len(groups) - 1)]
        _project(operands, some, rows.where(lanes < counts[some, None], len(groups)), result)
        done += step
    return result[:-1]


def _project(operands: Operands, experts: Tensor, rows: Tensor, result: Tensor) -> None:
    """Writes the products of some experts with their `rows` of pairs. The last row of `result` takes the unused."""
    pairs, x = len(result) - 1, operands.x.detach().flatten(0, -2)
    weights = layouts.dequantize(*layouts.load(operands.codes[experts], operands.scales[experts], operands.form))
    with torch.autocast(x.device.type, enabled=False):
        y = x[rows.clamp(max=pairs - 1) // (pairs // len(x))].float() @ weights.mT
    result[rows] = y if operands.bias is None else y + operands.bias.detach()[experts, None].float()
