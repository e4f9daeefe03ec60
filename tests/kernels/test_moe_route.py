"""`moe_route`: the routing and the sorting in one op."""

import pytest
import torch

from kernelpick import kernels
from kernelpick.kernels.ops.moe_route import OP, moe_route
from tests.support.kernel_checks import (
    assert_matches_reference,
    assert_near,
    every_variant,
    sample_candidates,
    target_for,
)

pytestmark = pytest.mark.interpreted


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 1, 1), (1, 128, 4), (3, 7, 5), (32, 2, 2), (41, 10, 3)])
def test_every_variant_matches_the_reference(device, tokens, experts, top_k):
    shape = OP.spec.shape({"tokens": tokens, "experts": experts, "top_k": top_k, "dtype": "bf16"})
    for candidate in sample_candidates(OP, shape, target_for(device), 2):
        assert_matches_reference(OP, candidate, shape, device)


def test_it_gives_what_the_two_ops_give_on_ties_and_values_that_are_not_finite(device):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[-0.0, 0, 0, -1, 0], [nan, -inf, 2, nan, -inf], [1, inf, 0, inf, 0], [nan] * 5])
    ids, wanted = kernels.softmax_topk(logits, 3)
    apart = kernels.moe_sort(ids, 5)
    for what, (sorting, weights) in every_variant(OP, device, lambda: moe_route(logits.to(device), 3)):
        for name in ("topk_ids", "order", "tiles"):
            assert torch.equal(getattr(sorting, name).cpu(), getattr(apart, name)), (what, name)
        assert_near(weights.cpu(), wanted, 1e-6, what)
