"""The sorting of (token, slot) pairs by expert, which every row tile of both stages can use.

A pair is `token * top_k + slot`. An id outside the experts is padding, and counts as one more expert after the last.
`order` lists the pairs by expert, then by token. `tiles` cuts each expert's run into tiles, once for each size in
`BLOCKS`; an entry is `start << 32 | expert << 8 | count`, or 0 for no tile.

An expert's first tile is at `min(start, expert + start // block)`. That leaves room for all the tiles before it,
and needs no sum over the other experts, so each can be sorted on its own.
"""

from __future__ import annotations

import torch
from torch import Tensor

BLOCKS = (8, 16, 32, 64, 128)
MAX_EXPERTS = 2**16
MAX_PAIRS = 2**30


def tile_count(pairs: int, experts: int, block: int) -> int:
    return min(pairs, experts + 1 + pairs // block)


def tile_span(pairs: int, experts: int, block: int) -> tuple[int, int]:
    """Where the entries for one size of tile begin, and how many they are."""
    return sum(tile_count(pairs, experts, b) for b in BLOCKS if b < block), tile_count(pairs, experts, block)


def table_length(pairs: int, experts: int) -> int:
    return sum(tile_span(pairs, experts, BLOCKS[-1]))


def groups_of(topk_ids: Tensor, experts: int) -> Tensor:
    """Each pair's expert, with padding as `experts`."""
    ids = topk_ids.flatten().long()
    return ids.where((ids >= 0) & (ids < experts), experts)


def sort_with_torch(topk_ids: Tensor, order: Tensor, tiles: Tensor, experts: int) -> None:
    ranked, pairs = groups_of(topk_ids, experts).sort(stable=True)
    order.copy_(pairs)
    groups = torch.arange(experts + 2, device=order.device)
    starts = torch.searchsorted(ranked, groups)
    for block in BLOCKS:
        first, count = tile_span(len(order), experts, block)
        places, firsts = torch.arange(count, device=order.device), torch.minimum(starts, groups + starts // block)
        owners = torch.searchsorted(firsts, places, right=True) - 1
        begins = starts[owners] + (places - firsts[owners]) * block
        sizes = (starts[owners + 1] - begins).clamp(0, block)
        tiles[first : first + count] = (begins << 32 | owners << 8 | sizes) * (sizes > 0)


def empty_sorting(topk_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Uninitialised `order` and `tiles`."""
    pairs = topk_ids.numel()
    return topk_ids.new_empty(pairs, dtype=torch.int32), topk_ids.new_empty(
        table_length(pairs, experts), dtype=torch.int64
    )
