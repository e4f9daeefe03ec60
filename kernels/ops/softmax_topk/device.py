"""ids = the k largest of logits + bias; weights = the softmax over those k."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import device_function, kernel, tl
from kernelpick.kernels.shared.selection.device import keys_of, largest


@kernel()
def route_token(
    Logits, Bias, Ids, Weights, E: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, SLOTS: tl.constexpr
) -> None:
    token, experts, slots = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, SLOTS)
    Logits += token * E
    ids = largest(keys_of(_biased(Logits, Bias, experts, experts < E), experts < E), experts, TOP_K, SLOTS)
    z = _biased(Logits, Bias, ids, slots < TOP_K)
    z = tl.where((slots < TOP_K) & (z == z), z, -float("inf"))
    # Equal infinities share the weight, where their difference would be NaN.
    top = tl.max(z)
    shares = tl.where(slots < TOP_K, tl.where(z == top, 1.0, tl.exp(z - top)), 0.0)
    tl.store(Ids + token * TOP_K + slots, ids, mask=slots < TOP_K)
    tl.store(Weights + token * TOP_K + slots, shares / tl.sum(shares), mask=slots < TOP_K)


@device_function
def _biased(Logits, Bias, experts, mask):
    z = tl.load(Logits + experts, mask=mask, other=0.0).to(tl.float32)
    if Bias is not None:
        z += tl.load(Bias + experts, mask=mask, other=0.0).to(tl.float32)
    return z
