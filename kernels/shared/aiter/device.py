"""What makes AITER's gated delta net keep our contract."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import device_function, kernel, tl


@kernel(do_not_specialize=["requests", "slots", "heads"])
def guard(
    Reads, Writes, SafeReads, SafeWrites, Live, ALog, DtBias, SafeALog, SafeDtBias, requests, slots, heads,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    _guard_slots(Reads, Writes, SafeReads, SafeWrites, Live, slots, places, places < requests)
    _guard_gates(ALog, DtBias, SafeALog, SafeDtBias, places, places < heads)


@device_function
def _guard_slots(Reads, Writes, SafeReads, SafeWrites, Live, slots, places, inside):
    """AITER skips a negative slot, but follows one that is past the pool. Both become -1, in int32."""
    reads, writes = tl.load(Reads + places, mask=inside, other=-1), tl.load(Writes + places, mask=inside, other=-1)
    live = (reads >= 0) & (reads < slots) & (writes >= 0) & (writes < slots)
    tl.store(SafeReads + places, tl.where(live, reads, -1).to(tl.int32), mask=inside)
    tl.store(SafeWrites + places, tl.where(live, writes, -1).to(tl.int32), mask=inside)
    tl.store(Live + places, live, mask=inside)


@device_function
def _guard_gates(ALog, DtBias, SafeALog, SafeDtBias, places, inside):
    """AITER's exp(A_log) * softplus(a + dt_bias) is NaN where one factor overflows as the other vanishes.

    Over 40, A_log leaves a decay only where the softplus is an exponential. So the excess can move to dt_bias.
    """
    rate = tl.load(ALog + places, mask=inside, other=0.0).to(tl.float32)
    dt_bias = tl.load(DtBias + places, mask=inside, other=0.0).to(tl.float32)
    moved = tl.where(rate > 40, tl.minimum(dt_bias + (rate - 40), 60000.0), dt_bias).to(SafeDtBias.dtype.element_ty)
    rate -= moved.to(tl.float32) - dt_bias
    tl.store(SafeALog + places, tl.where(rate > 80, 80.0, tl.where(rate < -87, -87.0, rate)), mask=inside)
    tl.store(SafeDtBias + places, moved, mask=inside)
