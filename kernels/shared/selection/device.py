"""Choosing the largest of a vector of scores."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import device_function, tl


@device_function
def keys_of(scores, valid):
    """Integers in the scores' order, with NaN as minus infinity. What is not `valid` is below them all."""
    bits = tl.where(scores != scores, -float("inf"), tl.where(scores == 0, 0.0, scores)).to(tl.int32, bitcast=True)
    return tl.where(valid, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), -(2**31))


@device_function
def largest(keys, places, COUNT: tl.constexpr, SLOTS: tl.constexpr):
    """The `places` of the `COUNT` largest keys, in order, in a vector of `SLOTS`. The lower place wins a tie."""
    slots, chosen = tl.arange(0, SLOTS), tl.zeros((SLOTS,), tl.int32)
    for slot in range(COUNT):
        place = tl.min(tl.where(keys == tl.max(keys), places, 2**31 - 1))
        chosen = tl.where(slots == slot, place, chosen)
        keys = tl.where(places == place, -(2**31), keys)
    return chosen
