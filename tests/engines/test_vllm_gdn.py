"""The gated delta net's decode kernel on vLLM's packed rows."""

import pytest

from kernelpick.engines.vllm.ops import gdn, incumbent
from tests.support.kernel_checks import assert_matches_reference, sample_candidates, target_for


@pytest.mark.interpreted
@pytest.mark.parametrize("family", [{"state_dtype": "bf16"}, {"key_dim": 48, "value_dim": 37}])
def test_it_matches_the_reference_and_zeroes_the_padding(device, family, monkeypatch):
    monkeypatch.setattr(incumbent, "setting", dict)
    shape = gdn.OP.spec.shape({"tokens": 4, "key_heads": 1, "value_heads": 2, "release": "0.26"} | family)
    if target_for(device).backend == "cpu":
        pytest.skip("needs a GPU or Triton's interpreter")
    candidates = [c for c in sample_candidates(gdn.OP, shape, target_for(device), 2) if c.variant == "state_rows"]
    assert candidates
    for candidate in candidates:
        assert_matches_reference(gdn.OP, candidate, shape, device)
