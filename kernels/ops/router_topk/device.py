"""ids = the k largest of sigmoid(logits) + bias within the best groups; weights = their sigmoids, scaled."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import device_function, kernel, tl
from kernelpick.kernels.shared.pointwise.device import await_inputs
from kernelpick.kernels.shared.selection.device import keys_of, largest


@kernel(do_not_specialize=["renormalize"])
def select_experts(
    Logits, Bias, Ids, Weights, stride_m, renormalize, scaling,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr, METHOD: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_S: tl.constexpr, SLOTS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, slots = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    Logits += token * stride_m
    BLOCK: tl.constexpr = BLOCK_G * BLOCK_S
    places = tl.arange(0, BLOCK)
    experts, valid = (
        places // BLOCK_S * SIZE + places % BLOCK_S,
        (places // BLOCK_S < GROUPS) & (places % BLOCK_S < SIZE),
    )
    await_inputs(EARLY)
    scores = tl.sigmoid(tl.load(Logits + experts, mask=valid, other=0.0).to(tl.float32))
    if Bias is not None:
        scores += tl.load(Bias + experts, mask=valid, other=0.0).to(tl.float32)
    if GROUPS > 1:
        grouped = tl.reshape(tl.where(valid & (scores == scores), scores, -float("inf")), (BLOCK_G, BLOCK_S))
        kept = _best_groups(grouped, Bias is not None and SIZE > 1, GROUPS, TOP_GROUPS, BLOCK_G, BLOCK_S)
        scores = tl.reshape(tl.where(kept[:, None], grouped, -float("inf")), (BLOCK,))

    keys = keys_of(scores, valid)
    if METHOD == "one_by_one":
        ids = largest(keys, experts, TOP_K, SLOTS)
    else:
        # With the id in the key, no two are equal, and the lower id is the larger.
        unique = keys.to(tl.int64) << 32 | (0x7FFFFFFF - experts)
        ids = 0x7FFFFFFF - tl.topk(unique, SLOTS).to(tl.int32)

    weights = tl.sigmoid(tl.load(Logits + ids, mask=slots < TOP_K, other=0.0).to(tl.float32))
    weights = tl.where((slots < TOP_K) & (weights == weights), weights, 0.0)
    weights = tl.where(renormalize != 0, weights / (tl.sum(weights) + 1e-20), weights)
    tl.store(Ids + token * TOP_K + slots, ids, mask=slots < TOP_K)
    tl.store(Weights + token * TOP_K + slots, weights * scaling, mask=slots < TOP_K)


@device_function
def _best_groups(
    scores, TWO: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK_G: tl.constexpr,
    BLOCK_S: tl.constexpr,
):  # fmt: skip
    merit = tl.max(scores, axis=1)
    if TWO:
        is_top = scores == merit[:, None]
        second = tl.max(tl.where(is_top, -float("inf"), scores), axis=1)
        merit += tl.where(tl.sum(is_top.to(tl.int32), axis=1) > 1, merit, second)
    groups = tl.arange(0, BLOCK_G)
    keys = keys_of(merit, groups < GROUPS)
    ahead = (keys[None, :] > keys[:, None]) | ((keys[None, :] == keys[:, None]) & (groups[None, :] < groups[:, None]))
    return tl.sum(ahead.to(tl.int32), axis=1) < TOP_GROUPS
