import pytest
import torch

from kernelpick import kernels
from kernelpick.core import InputError
from kernelpick.kernels.ops.router_topk import OP
from tests.support.harness import golden
from tests.support.kernel_checks import (
    INTERPRETED,
    assert_matches_reference,
    assert_near,
    every_variant,
    sample_candidates,
    target_for,
)


@pytest.mark.interpreted
@pytest.mark.parametrize("name", ["kimi_k3", "deepseek_v3", "step3", "negative_bias"])
def test_golden_vectors(device, name):
    v = golden(f"topk_{name}", device)
    rows = slice(2 if INTERPRETED else None)
    settings = [v[key].item() for key in ("top_k", "num_groups", "topk_groups", "renormalize", "scaling")]
    for what, (ids, weights) in every_variant(
        OP, device, lambda: kernels.router_topk(v["logits"][rows], v["bias"], *settings)
    ):
        assert torch.equal(ids, v["topk_ids"][rows]), what
        assert_near(weights, v["topk_weights"][rows], 1e-6, what)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("experts", "top_k", "groups", "top_groups"),
    [(1, 1, 1, 1), (7, 7, 1, 1), (5, 2, 5, 3), (150, 5, 3, 2), (288, 8, 1, 1)],
)
def test_any_count_of_experts_with_ties_and_values_that_are_not_finite(device, experts, top_k, groups, top_groups):
    shape = OP.spec.shape({"tokens": 3, "experts": experts, "top_k": top_k, "groups": groups, "top_groups": top_groups})
    for candidate in sample_candidates(OP, shape, target_for(device), 1):
        assert_matches_reference(OP, candidate, shape, device)


@pytest.mark.interpreted
def test_the_policy_for_ties_and_nan(device):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[0] * 5, [nan, -inf, nan, inf, nan], [nan] * 5], device=device)
    bias = torch.tensor([0, -9, 0.25, 0, 0], device=device)
    for what, (ids, weights) in every_variant(OP, device, lambda: kernels.router_topk(logits, bias, 3)):
        assert ids.tolist() == [[2, 0, 3], [3, 1, 0], [0, 1, 2]], what
        assert_near(weights, torch.tensor([[1 / 3] * 3, [1, 0, 0], [0, 0, 0]], device=device), 1e-6, what)


@pytest.mark.interpreted
@pytest.mark.parametrize(("bias", "wanted"), [(None, [0, 1]), ([0.0] * 4, [2, 3])])
def test_a_group_scores_its_best_two_only_with_a_bias(device, bias, wanted):
    logits, bias = torch.tensor([[3.0, -3, 1, 1]], device=device), bias and torch.tensor(bias, device=device)
    for what, (ids, _) in every_variant(OP, device, lambda: kernels.router_topk(logits, bias, 2, groups=2)):
        assert ids.tolist() == [wanted], what


def test_results_repeat_bit_for_bit_on_views_and_at_any_batch(device):
    new = kernels.Inputs(device)
    logits, bias = new.normal((64, 1000), torch.bfloat16)[:, 3:899], new.normal((896,), torch.float32, std=0.01)
    first = kernels.router_topk(logits, bias, 16)
    for _ in range(5):
        assert all(map(torch.equal, kernels.router_topk(logits, bias, 16), first))
    assert torch.equal(kernels.router_topk(logits[:1].contiguous(), bias, 16, 8, 8)[0], first[0][:1])
    assert kernels.router_topk(logits[:0], bias, 16)[1].shape == (0, 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 13}, "top_k must be an int from 1 to 12, got 13"),
        ({"groups": 5}, "groups must divide the 12 experts, got 5"),
        ({"groups": 4, "top_groups": 5}, "top_groups must be an int from 1 to 4"),
        ({"bias": torch.zeros(11)}, r"bias must have shape \[12\]"),
        ({"scaling": torch.inf}, "scaling must be a finite number"),
        ({"renormalize": "no"}, "renormalize must be true or false"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        kernels.router_topk(**{"logits": torch.zeros(2, 12), "bias": torch.zeros(12), "top_k": 2} | change)
