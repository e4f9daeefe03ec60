"""What makes AITER's gated delta net keep our contract."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import kernel, tl


@kernel(do_not_specialize=["requests", "slots"])
def guard_slots(Reads, Writes, SafeReads, SafeWrites, Live, requests, slots, BLOCK: tl.constexpr) -> None:
    """AITER skips a negative slot, but follows one that is past the pool. Both become -1, in int32."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < requests
    reads, writes = tl.load(Reads + places, mask=inside, other=-1), tl.load(Writes + places, mask=inside, other=-1)
    live = (reads >= 0) & (reads < slots) & (writes >= 0) & (writes < slots)
    tl.store(SafeReads + places, tl.where(live, reads, -1).to(tl.int32), mask=inside)
    tl.store(SafeWrites + places, tl.where(live, writes, -1).to(tl.int32), mask=inside)
    tl.store(Live + places, live, mask=inside)
