"""`softmax_topk` and `moe_sort` in one program, for so few tokens that every pair can be compared with every other."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import kernel, tl
from kernelpick.kernels.shared.pointwise.device import await_inputs
from kernelpick.kernels.shared.selection.device import keys_of


@kernel(do_not_specialize=["tokens", "entries"])
def route_and_sort(
    Logits, Ids, Weights, Order, Tiles, tokens, entries,
    E: tl.constexpr, TOP_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr, SLOTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    PAIRS: tl.constexpr = BLOCK_M * SLOTS
    rows, experts, slots = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_E)[None, :], tl.arange(0, SLOTS)[None, :]
    await_inputs(EARLY)
    logits = tl.load(Logits + rows * E + experts, mask=(rows < tokens) & (experts < E), other=0.0)
    places = tl.arange(0, 8 * PAIRS)
    tl.store(Tiles + places, 0, mask=places < entries)

    keys = keys_of(logits.to(tl.float32), experts < E)
    ids, best = tl.zeros((BLOCK_M, SLOTS), tl.int32), tl.zeros((BLOCK_M, SLOTS), tl.int32)
    for slot in range(TOP_K):
        key = tl.max(keys, 1, keep_dims=True)
        expert = tl.min(tl.where(keys == key, experts, E), 1, keep_dims=True)
        ids, best = tl.where(slots == slot, expert, ids), tl.where(slots == slot, key, best)
        keys = tl.where(experts == expert, -(2**31), keys)
    z = tl.where(best < 0, best ^ 0x7FFFFFFF, best).to(tl.float32, bitcast=True)
    # Equal infinities share the weight, where their difference would be NaN.
    top = tl.max(tl.where(slots < TOP_K, z, -float("inf")), 1, keep_dims=True)
    shares = tl.where(slots < TOP_K, tl.where(z == top, 1.0, tl.exp(z - top)), 0.0)
    used = (rows < tokens) & (slots < TOP_K)
    tl.store(Ids + rows * TOP_K + slots, ids, mask=used)
    tl.store(Weights + rows * TOP_K + slots, shares / tl.sum(shares, 1, keep_dims=True), mask=used)

    lanes, groups = tl.arange(0, PAIRS), tl.reshape(tl.where(used, ids, E), (PAIRS,))
    own, others = groups[:, None], groups[None, :]
    # Three counts in one sum: the pairs of earlier experts, those of this expert, and those of it that come first.
    marks = tl.where(
        others == own, tl.where(lanes[None, :] < lanes[:, None], 0x100400, 0x400), (others < own).to(tl.int32)
    )
    counts = tl.sum(marks, 1)
    start, count, rank = counts & 0x3FF, counts >> 10 & 0x3FF, counts >> 20
    tl.store(Order + start + rank, lanes // SLOTS * TOP_K + lanes % SLOTS, mask=groups < E)
    tl.debug_barrier()  # The table's zeros come before its entries.
    for level in tl.static_range(3, 8):
        place = tl.minimum(start, groups + (start >> level)) + (rank >> level)
        entry = (start + rank).to(tl.int64) << 32 | groups << 8 | tl.minimum(count - rank, 1 << level)
        tl.store(Tiles + place, entry, mask=(groups < E) & (rank % (1 << level) == 0))
        Tiles += tl.minimum(tokens * TOP_K, E + 1 + (tokens * TOP_K >> level))
