"""The arithmetic of a comparison."""

import random

import pytest

from kernelpick.core.errors import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.document import shipped
from kernelpick.engines.comparison import markdown, measuring, verdict
from kernelpick.engines.comparison.campaign import campaign_for
from kernelpick.engines.comparison.engine import Generation
from kernelpick.engines.comparison.job import EngineJob, Measurement
from kernelpick.tuner.campaign.plan import plan_families


def generation(*stretches):
    """From each stretch's steps, their seconds and their requests."""
    steps, now = [], 0
    for count, seconds, requests in stretches:
        for _ in range(count):
            steps.append((now := now + seconds, requests))
    return Generation(steps, [])


def test_a_decode_step_leaves_out_the_ramp_up_the_drain_and_a_preemption():
    steps = generation((2, 0.9, 3), (1, 0.9, 8), (20, 0.01, 8), (1, 0.002, 8), (1, 0.5, 7), (9, 0.3, 8))
    assert measuring.decode_ms(steps, 8) == pytest.approx(10)
    with pytest.raises(InputError, match="does not decode 9 requests at once"):
        measuring.decode_ms(steps, 9)


def test_busy_time_counts_overlaps_once_and_leaves_out_waits():
    start = 10**18
    launches = [("a", 0, 100_000), ("b", 50_000, 20_000), ("a", 101_000, 99_000), ("b", 900_000, 100_000)]
    summary = measuring.summarise([(name, start + at, length) for name, at, length in launches], steps=2)
    assert summary == {
        "busy_ms": 0.15,
        "launches": 2,
        "pause_us": 1.0,
        "kernels": [{"name": "a", "us": 99.5, "launches": 1}, {"name": "b", "us": 60, "launches": 1}],
    }


def logprobs(noise, seed):
    truth, draw = random.Random(0), random.Random(seed)
    values = [truth.gauss(-12, 2.5) for _ in range(256)]
    paths = {"prefill": values, "decode 1": values[:64]}
    return {name: [value + draw.gauss(0, 2.5 * noise) for value in path] for name, path in paths.items()}


def agrees(stock, tuned):
    return [path.agrees for path in verdict.agreement(stock, tuned).paths]


def test_the_limit_follows_stocks_own_noise_but_never_admits_another_model():
    assert agrees(logprobs(0.12, 1), logprobs(0.12, 2)) == [True, True]
    assert agrees(logprobs(0, 1), logprobs(0.17, 2)) == [False, False]
    assert agrees(logprobs(1, 1), logprobs(1, 2)) == [False, False]


def test_a_few_flipped_experts_pass():
    tuned = logprobs(0.01, 2)
    tuned["decode 1"][:4] = [value + 1.5 for value in tuned["decode 1"][:4]]
    assert agrees(logprobs(0.01, 1), tuned) == [True, True]


@pytest.mark.parametrize(
    ("tuned_ms", "busy_ms", "outcome"),
    [
        ([10.15] * 5, 10, "same"),  # Two starts differ by this much, however steady each is.
        ([10.4] * 5, 10, "slower"),
        ([10.4] * 5, 5, "same"),
        ([9, 10, 10.4, 11, 12], 10, "same"),
        ([9.6] * 5, 9, "faster"),
    ],
)
def test_noise_covers_the_repeats_and_the_second_start(tuned_ms, busy_ms, outcome):
    description = {"kv_cache_tokens": None, "census": {"snapshot": None, "taken": [], "left": []}}
    stock = Measurement(description, {"decode 1": [10] * 5}, logprobs(0, 1))
    tuned = Measurement(description, {"decode 1": tuned_ms}, logprobs(0, 1), {"decode 1": {"busy_ms": busy_ms}})
    result = verdict.compare(stock, tuned)
    assert (result.cases[0].outcome, bool(result.problems)) == (outcome, outcome == "slower")


def pausing(ms, pauses_us):
    census = {"snapshot": None, "taken": [], "left": []}
    description = {"kv_cache_tokens": None, "census": census, "version": "0", "device": "GPU", "graph_sizes": []}
    profiles = {name: {"pause_us": us, "launches": 500} for name, us in pauses_us.items()}
    return Measurement(description, {name: [ms] * 5 for name in pauses_us}, logprobs(0, 1), profiles)


@pytest.mark.parametrize(("tuned_us", "is_said"), [(0.5, True), (0.15, False), (None, False)])
def test_a_longer_pause_between_launches_is_named_and_excuses_no_slowdown(tuned_us, is_said):
    result = verdict.compare(pausing(7, {"decode 1": 0.1}), pausing(7.2, {"decode 1": tuned_us}))
    text = markdown.render(EngineJob("vllm", "m", [1], 64, {}), result, "m")
    assert ("0.10 µs between launches for stock, and 0.50 for tuned" in text and "about 0.20 ms" in text) == is_said
    assert ("pauses" in text) == is_said
    assert result.problems == ["decode 1 is slower: 0.97x"]


def test_a_pause_that_early_launches_shorten_at_one_size_is_not_put_down_to_the_process():
    stock = pausing(7, {"decode 1": 0.45, "decode 16": 0.45, "prefill 64": 0.45})
    result = verdict.compare(stock, pausing(7, {"decode 1": 0.16, "decode 16": 0.45, "prefill 64": 1.06}))
    assert "pauses" not in markdown.render(EngineJob("sglang", "m", [1, 16], 64, {}), result, "m")


def test_a_short_budget_goes_to_one_layout():
    shape = {"model_dim": 2880, "inter_dim": 2880, "experts": 32, "top_k": 4}
    reported = [{"op": "moe_stage2", "shape": shape, "layers": 24, "tokens": [1, 64]}]
    ops, h100 = shipped().ops, parse_target("h100")
    short, long = (plan_families(campaign_for("m", reported, budget, ops, h100), ops, h100) for budget in (60, 600))
    assert len(long) > 1
    assert short == long[:1]
    assert short[0].weights == {1: 24, 64: 3}
