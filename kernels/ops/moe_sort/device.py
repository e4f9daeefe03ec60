"""A stable counting sort, one program for each expert. `kernels/shared/experts/sorting.py` describes what it writes."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import device_function, kernel, tl


@kernel(do_not_specialize=["pairs"])
def sort_pairs(Ids, Order, Tiles, pairs, E: tl.constexpr, BLOCK: tl.constexpr) -> None:
    expert, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    before, own = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, pairs, BLOCK):
        groups = _groups(Ids, first + offsets, pairs, E)
        before += (groups < expert).to(tl.int32)
        own += (groups == expert).to(tl.int32)
    start, count = tl.sum(before), tl.sum(own)

    if count > 0:
        place = start
        for first in range(0, pairs, BLOCK):
            matches = (_groups(Ids, first + offsets, pairs, E) == expert).to(tl.int32)
            tl.store(Order + place + tl.cumsum(matches) - 1, first + offsets, mask=matches != 0)
            place += tl.sum(matches)

    lanes = tl.arange(0, 32)
    for level in tl.static_range(3, 8):
        first_tile = tl.minimum(start, expert + (start >> level))
        tiles = tl.minimum(start + count, expert + 1 + ((start + count) >> level)) - first_tile
        for first in range(0, tiles, 32):
            done = (first + lanes) << level
            size = tl.minimum(count - done, 1 << level)
            entries = (start + done).to(tl.int64) << 32 | expert << 8 | size
            tl.store(Tiles + first_tile + first + lanes, tl.where(size > 0, entries, 0), mask=first + lanes < tiles)
        Tiles += tl.minimum(pairs, E + 1 + (pairs >> level))


@device_function
def _groups(Ids, places, pairs, E: tl.constexpr):
    """Padding is expert E, and a place past the end belongs to no expert."""
    ids = tl.load(Ids + places, mask=places < pairs, other=0)
    return tl.where(places < pairs, tl.where((ids >= 0) & (ids < E), ids, E).to(tl.int32), E + 1)
