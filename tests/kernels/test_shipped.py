"""The data that comes with the package."""

import pytest

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.values import canonical_json
from kernelpick.engines.sglang.ops.entry import OPS as SGLANG_OPS
from kernelpick.engines.vllm.ops.entry import OPS as VLLM_OPS
from kernelpick.kernels.registry import builtin_ops
from kernelpick.resolver import Resolver
from kernelpick.tuner import Campaign
from kernelpick.tuner.campaign.plan import plan_families
from tests.support.harness import ROOT

H100 = "triton=3.6.0,torch=2.11.0,cuda=13.0"


def test_the_descriptions_match_the_code():
    described = {name: canonical_json(spec.to_dict()) for name, spec in shipped().ops.items()}
    assert described == {
        name: canonical_json(op.spec.to_dict())
        for name, op in (builtin_ops() | {op.name: op for op in (*VLLM_OPS, *SGLANG_OPS)}).items()
    }, "run `make ship`"


@pytest.mark.parametrize("file", sorted((ROOT / "configs" / "campaigns").glob("*.yaml")), ids=lambda file: file.stem)
def test_every_shipped_campaign_has_current_h100_winners_at_every_size(file):
    resolver = Resolver()
    for plan in plan_families(Campaign.from_file(file.stem), shipped().ops, parse_target("h100")):
        # An answer can change only at the end of a range.
        winners = [winner for own in shipped().promotions_of(plan.spec.name, plan.family) for winner in own.winners]
        edges = {end + step for winner in winners for end in (winner.low, winner.high) for step in (-1, 0, 1)}
        for tokens in {1, *plan.sizes, *(edge for edge in edges if 0 < edge < max(plan.sizes))}:
            choice = resolver.resolve(plan.spec.name, target="h100", toolchain=H100, **plan.shape(tokens))
            assert (choice.evidence, choice.stale) == ("measured", False), choice
            assert choice.match in (("exact",) if tokens in plan.sizes else ("exact", "range")), choice


@pytest.mark.parametrize("target", ["gfx950", "gfx942", "mi355x", "mi300x", "mi308x", "mi300x:38"])
@pytest.mark.parametrize("op", sorted(shipped().ops))
def test_amd_gets_compiled_defaults_and_never_a_time(op, target):
    resolver = Resolver()
    for shape in shipped().ops[op].examples:
        choice = resolver.resolve(op, target=target, **shape)
        # Those layouts are Hopper's, and `moe_experts` has no kernel of its own.
        evidence = "none" if shape.get("layout", "").startswith("planes") or op == "moe_experts" else "compiled"
        assert (choice.match, choice.evidence, choice.latency_us) == ("default", evidence, None)
        has_kpack = "kpack" in shipped().ops[op].variants[choice.variant].params
        assert ("kpack" in choice.config) == (has_kpack and target not in ("gfx950", "mi355x"))
