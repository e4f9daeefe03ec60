"""`softmax_topk`, `moe_sort`, and the routing that the tuner draws."""

import pytest
import torch

from kernelpick import kernels
from kernelpick.core import InputError
from kernelpick.kernels.ops import moe_sort, softmax_topk
from kernelpick.kernels.shared.experts.routing import draw_ids
from tests.support.harness import golden
from tests.support.kernel_checks import (
    assert_matches_reference,
    assert_near,
    every_variant,
    sample_candidates,
    target_for,
)


@pytest.mark.interpreted
@pytest.mark.parametrize("name", ["moe_sorting_0", "moe_sorting_1", "moe_sorting_2"])
def test_golden_sorting(device, name):
    vectors = golden(name, device)
    ids, experts, block = vectors["topk_ids"], int(vectors["num_experts"]), int(vectors["block"])
    if (mask := vectors.get("expert_mask")) is not None:
        ids, experts = (mask.cumsum(0) * mask - 1)[ids.long()], int(mask.sum())
    used = int(vectors["num_valid_ids"][0])
    wanted = {"sorted_ids": used, "sorted_weights": used, "sorted_expert_ids": used // block, "num_valid_ids": 2}
    for what, sorting in every_variant(moe_sort.OP, device, lambda: kernels.moe_sort(ids, experts)):
        for got, (key, length) in zip(sorting.to_aiter(vectors["topk_weights"], block), wanted.items(), strict=True):
            assert torch.equal(got[:length], vectors[key][:length]), (what, key)


@pytest.mark.interpreted
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 1, 1), (1, 20, 16), (37, 10, 6), (300, 3, 2)])
def test_sorting_with_empty_and_full_experts_and_padding(device, tokens, experts, top_k):
    shape = moe_sort.OP.spec.shape({"tokens": tokens, "experts": experts, "top_k": top_k, "routing": "skewed"})
    for candidate in sample_candidates(moe_sort.OP, shape, target_for(device), 2):
        assert_matches_reference(moe_sort.OP, candidate, shape, device)


@pytest.mark.interpreted
def test_ids_that_would_wrap_in_32_bits_are_padding(device):
    ids = torch.tensor([[2**32 + 1, 1], [-(2**32), 0]], device=device)
    for what, sorting in every_variant(moe_sort.OP, device, lambda: kernels.moe_sort(ids, 3)):
        assert sorting.order.tolist() == [3, 1, 0, 2], what


@pytest.mark.interpreted
def test_golden_softmax_routing(device):
    vectors = golden("softmax_topk_gptoss", device)
    for what, (ids, weights) in every_variant(
        softmax_topk.OP, device, lambda: kernels.softmax_topk(vectors["logits"], 4)
    ):
        assert torch.equal(ids, vectors["topk_ids"]), what
        assert_near(weights, vectors["topk_weights"], 1e-6, what)


@pytest.mark.interpreted
def test_softmax_routing_with_ties_and_values_that_are_not_finite(device):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor(
        [[-0.0, 0, 0, -1, 0], [nan, -inf, 2, nan, -inf], [1, inf, 0, inf, 0], [nan] * 5], device=device
    )
    wanted = torch.tensor([[1 / 3] * 3, [1, 0, 0], [0.5, 0.5, 0], [1 / 3] * 3], device=device)
    for what, (ids, weights) in every_variant(softmax_topk.OP, device, lambda: kernels.softmax_topk(logits, 3)):
        assert ids.tolist() == [[0, 1, 2], [2, 0, 1], [1, 3, 0], [0, 1, 2]], what
        assert_near(weights, wanted, 1e-6, what)


@pytest.mark.parametrize("routing", ["uniform", "skewed"])
def test_tuning_routes_are_valid_and_seeded(routing):
    shape = {"tokens": 2000, "experts": 64, "top_k": 4, "routing": routing}
    ids = draw_ids(shape, kernels.Inputs("cpu", 3))
    assert torch.equal(ids, draw_ids(shape, kernels.Inputs("cpu", 3)))
    assert (ids.sort(1).values.diff() > 0).all()
    counts = torch.bincount(ids.flatten())
    assert len(counts) == 64
    assert (counts.max() > 5 * counts.median()) == (routing == "skewed")


def test_the_edge_cases_have_an_empty_expert_a_full_one_and_padding():
    ids = draw_ids({"tokens": 50, "experts": 8, "top_k": 3, "routing": "uniform"}, kernels.Inputs("cpu", 0, True))
    counts = torch.bincount(ids.flatten() + 1).tolist()
    assert counts[0] > 0 < counts[9]
    assert {0, 50} <= set(counts[1:9])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.moe_sort(torch.zeros(2, 2), 4), "topk_ids must be torch.int32 or torch.int64"),
        (lambda: kernels.moe_sort(torch.zeros(2, 2).int(), 0), "experts must be an int from 1 to 65536, got 0"),
        (
            lambda: kernels.moe_sort(torch.zeros(2, 2).int(), 4, routing="even"),
            "routing must be one of uniform, skewed",
        ),
        (lambda: kernels.softmax_topk(torch.zeros(2, 3), 4), "top_k must be an int from 1 to 3, got 4"),
        (lambda: kernels.softmax_topk(torch.zeros(2, 3), 2, torch.zeros(4)), r"bias must have shape \[3\]"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
