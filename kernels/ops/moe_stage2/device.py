"""What stage 2 needs around its tiles: zeroing before atomics, or the sum over slots after them."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import kernel, tl


@kernel()
def zero_rows(Out, N: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    off_n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + tl.program_id(0).to(tl.int64) * N + off_n, tl.zeros((BLOCK,), tl.bfloat16), mask=off_n < N)


@kernel(do_not_specialize=["pairs"])
def sum_slots(
    Parts, Ids, Out, pairs,
    E: tl.constexpr, N: tl.constexpr, TOP_K: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    off_n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    # Nothing wrote the parts of a padding slot. One bit for each slot is worked out while the tiles still run.
    off_slot = tl.arange(0, 64)
    ids = tl.load(Ids + token * TOP_K + off_slot, mask=off_slot < TOP_K, other=-1)
    written = tl.sum(((ids >= 0) & (ids < E)).to(tl.int64) << off_slot)
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        mask = (off_n < N) & ((written >> slot & 1) != 0)
        for split in tl.static_range(SPLITS):
            row = token * TOP_K + slot + split * pairs.to(tl.int64)
            total += tl.load(Parts + row * N + off_n, mask=mask, other=0.0).to(tl.float32)
    tl.store(Out + token * N + off_n, total.to(tl.bfloat16), mask=off_n < N)
