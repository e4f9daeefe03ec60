"""The search, the judging and the ranges, on a simulated device and a real database."""

import itertools
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.trial import OUT_OF_BUDGET, Build
from kernelpick.core.snapshot.winners import Subject
from kernelpick.core.spec.op import Default, VariantSpec
from kernelpick.core.values import Candidate, Values
from kernelpick.store import Store
from kernelpick.tuner import Campaign, Workload
from kernelpick.tuner.effort import EFFORT
from kernelpick.tuner.executors.process import OutOfTime
from kernelpick.tuner.family import judge
from kernelpick.tuner.promotion.ranges import probes_between
from kernelpick.tuner.workflows.tuning import run_campaign
from tests.support.simulated import Device, fleet_of, staircase, tiled_op

TEN = list(range(10))
WIDE = {"a": TEN, "b": TEN, "c": TEN}


def served(db, device, sizes, **family):
    with Store(db) as store:
        snapshot = store.live_snapshot()
    return [lookup(snapshot, snapshot.ops["tiled"], device.machine.target, {"tokens": t, **family}) for t in sizes]


def winners(report):
    return [size.config for size in report.families[0].sizes]


def noisy_final(draw, **true_us):
    return {
        name: [us * (1 + 0.15 * turn / EFFORT.rounds) * draw.gauss(1, 0.03) for turn in range(EFFORT.rounds)]
        for name, us in true_us.items()
    }


def earned(final):
    return [name for name, claim in judge.claims(final, ["old"], ["old"]).items() if claim.earned]


def test_under_noise_and_drift_ten_percent_wins_and_a_tie_never_does():
    draw = random.Random(0)
    for _ in range(300):
        assert earned(noisy_final(draw, old=10, new=9, tie=10)) == ["new"]
        assert earned(noisy_final(draw, a=10, old=10, b=10)) == ["old"]


def test_a_gain_under_the_margin_does_not_unseat_even_without_noise():
    assert earned({"old": [10.0] * 25, "new": [9.9] * 25}) == ["old"]


@pytest.mark.parametrize("seed", range(4))
def test_a_noisy_campaign_finds_the_faster_one_in_any_order(db, seed):
    tiles = [16, *random.Random(seed).sample([32, 64, 128], 3)]
    device = Device(tiled_op(tile=tiles), lambda c, s: 9 if c["tile"] == 64 else 10, noise=0.03, drift=0.15, seed=seed)
    assert winners(device.tune(db, [8])) == [{"tile": 64}]


def test_ranges_cover_every_size_with_nearly_the_best(db):
    device = Device(tiled_op(), noise=0.002)
    device.tune(db, [1, 16, 256])
    sizes = range(1, 257)
    for tokens, choice in zip(sizes, served(db, device, sizes), strict=True):
        shape = {"tokens": tokens, "width": 64}
        assert choice.match == ("exact" if tokens in (1, 16, 256) else "range")
        assert staircase(choice.config, shape) <= 1.04 * min(staircase({"tile": t}, shape) for t in (16, 32, 64, 128))


@pytest.mark.parametrize("crossover", [5, 21, 100, 700])
def test_a_crossover_off_the_grid_is_found_and_both_ends_are_checked(db, crossover):
    device = Device(tiled_op(tile=[16, 32]), lambda c, s: 10 if (s["tokens"] <= crossover) == (c["tile"] == 16) else 20)
    first, second = device.tune(db, [1, 1024]).families[0].ranges
    assert (first["low"], first["high"] + 1, second["high"]) == (1, second["low"], 1024)
    assert abs(first["high"] - crossover) <= crossover // 32
    for span in (first, second):
        checked = {t for entrants, t in device.finals if Candidate("tiled", Values(span["config"])) in entrants}
        assert {span["low"], span["high"]} <= checked
        assert any(t % 2 for t in checked if max(span["low"], 2) <= t <= span["high"])


def beside_a_library(**space):
    spec = tiled_op(**{"tile": [64]} | space)
    variants = {**spec.variants, "library": VariantSpec("library", "v1", {})}
    return replace(spec, variants=variants, defaults=[Default("library", {})])


def test_a_library_that_is_slow_only_at_the_probes_keeps_the_sizes_between(db):
    device = Device(beside_a_library(), lambda c, s: 33 if c else 42 if s["tokens"] in (384, 416) else 26)
    device.tune(db, [256, 512])
    choices = zip(range(256, 513), served(db, device, range(256, 513)), strict=True)
    assert [tokens for tokens, choice in choices if choice.variant == "tiled"] == [384, 416]


def test_kernels_far_behind_a_library_are_not_probed(db):
    device = Device(beside_a_library(a=TEN), lambda c, s: 50 + c["a"] if c else 26)
    [whole] = device.tune(db, [256, 512]).families[0].ranges
    assert (whole["low"], whole["high"], whole["variant"]) == (256, 512, "library")
    assert {(c.variant, tokens % 32) for c, tokens in device.trials if 256 < tokens < 512} == {("library", 0)}


def test_a_cliff_goes_to_the_gaps_best_kernel_and_not_to_one_past_its_step(db):
    def latency_us(config, shape):
        if not config:
            return 80 if 392 < shape["tokens"] <= 408 else 25
        return 28 if config["tile"] == 64 else 20 if shape["tokens"] <= 384 else 40

    device = Device(beside_a_library(tile=[64, 128]), latency_us)
    device.tune(db, [256, 512])
    assert {choice.config.get("tile") for choice in served(db, device, range(393, 409))} == {64}


@pytest.mark.parametrize("tiled_us", [28, 32])
def test_a_librarys_cliff_between_two_probes_goes_to_the_tiled_kernel(db, tiled_us):
    spec = beside_a_library()
    device = Device(spec, lambda c, s: tiled_us if c else 37 if 392 < s["tokens"] <= 408 else 25)
    device.tune(db, [256, 512])
    choices = dict(zip(range(256, 513), served(db, device, range(256, 513)), strict=True))
    assert {choices[tokens].variant for tokens in range(393, 409)} == {"tiled"}
    assert {choices[tokens].variant for tokens in (256, 384, 416, 470, 512)} == {"library"}
    again = Device(spec, device.latency_us)
    again.tune(db, [256, 512])
    assert (again.trials, again.finals) == ([], [])


def test_a_settled_search_has_tried_every_step_from_its_best(db):
    device = Device(tiled_op(**WIDE), lambda c, s: random.Random(str(c)).uniform(10, 20))
    device.tune(db, [8])
    tried = [candidate.config for candidate, _ in device.trials]
    best = min(tried, key=lambda config: device.latency_us(config, {}))
    steps = [{**best, name: best[name] + step} for name in WIDE for step in (-1, 1) if best[name] + step in TEN]
    assert all(step in tried for step in steps)
    assert len(tried) < 300


def test_behind_a_library_the_steps_from_our_own_best_four_are_tried(db):
    device = Device(beside_a_library(**WIDE), lambda c, s: random.Random(str(c)).uniform(10, 20) if c else 9.9)
    device.tune(db, [8])
    tried = [candidate.config for candidate, _ in device.trials if candidate.config]
    for best in sorted(tried, key=lambda config: device.latency_us(config, {}))[:4]:
        steps = [{**best, name: best[name] + step} for name in WIDE for step in (-1, 1) if best[name] + step in TEN]
        assert all(step in tried for step in steps)


def test_a_step_from_the_best_that_is_too_large_is_stepped_down_from(db):
    def fits(config):
        return sum(config[name] for name in WIDE) % 2 == 0

    device = Device(
        tiled_op(**WIDE),
        lambda c, s: random.Random(str(c)).uniform(10, 20),
        builds=lambda build: build if fits(build.candidate.config) else replace(build, status="too_large"),
    )
    device.tune(db, [8])
    tried = [candidate.config for candidate, _ in device.trials]
    best = min(tried, key=lambda config: device.latency_us(config, {}))
    trades = [{**best, up: best[up] + 1, down: best[down] - 1} for up, down in itertools.permutations(WIDE, 2)]
    trades = [trade for trade in trades if all(trade[name] in TEN for name in WIDE)]
    assert trades
    assert all(trade in tried for trade in trades)


def test_a_winner_that_is_wrong_only_on_partial_tiles_is_served_nowhere(db):
    times = {16: 30, 32: 20, 64: 5}
    device = Device(
        tiled_op(tile=[16, 32, 64]), lambda c, s: None if c["tile"] == 64 and s["tokens"] % 2 else times[c["tile"]]
    )
    report = device.tune(db, [64, 128])
    assert report.families[0].failures["incorrect"]["count"] == 1
    assert {choice.config["tile"] for choice in served(db, device, range(64, 129))} == {32}


def test_candidates_that_tie_leave_few_winners(db):
    device = Device(tiled_op(a=TEN), lambda c, s: 20 if c["tile"] == 16 else 10 + (c["a"] * s["tokens"]) % 7 / 100)
    assert len(device.tune(db, [1, 2, 4, 8, 16, 32]).families[0].ranges) == 1


@pytest.mark.parametrize("sampler", ["surrogate", "tpe", "random", "grid"])
def test_nothing_is_compiled_or_measured_twice(db, sampler):
    first, again = (Device(tiled_op(a=TEN, b=[4, 5, 6]), noise=0.002) for _ in range(2))
    report = first.tune(db, [16, 64], sampler=sampler, patience=8)
    assert len(set(first.trials)) == len(first.trials)
    assert len(set(first.compiled)) == len(first.compiled) < 120
    assert again.tune(db, [16, 64], sampler=sampler, patience=8).snapshot == report.snapshot
    assert (again.compiled, again.trials, again.finals) == ([], [], [])


def test_adding_a_value_or_a_size_measures_only_what_is_new(db):
    Device(tiled_op(tile=[16, 32])).tune(db, [1, 2])
    device = Device(tiled_op(tile=[16, 32, 64]))
    device.tune(db, [1, 2])
    assert sorted((c.config["tile"], tokens) for c, tokens in device.trials) == [(64, 1), (64, 2)]
    device.trials.clear()
    device.tune(db, [3])
    assert {tokens for _, tokens in device.trials} == {3}
    assert [choice.match for choice in served(db, device, [1, 2, 3])] == ["exact"] * 3


def test_a_settled_search_still_tries_a_value_that_was_added(db):
    Device(tiled_op(**WIDE)).tune(db, [16])
    device = Device(tiled_op(tile=[16, 32, 64, 128, 8], **WIDE))
    device.tune(db, [16])
    assert 8 in {candidate.config["tile"] for candidate, _ in device.trials}


def test_seeded_runs_repeat_and_find_the_best_of_4000_in_a_few_dozen(tmp_path):
    devices = [Device(tiled_op(**WIDE)) for _ in range(3)]
    reports = [d.tune(str(tmp_path / f"{i}.db"), [64], seed=i // 2) for i, d in enumerate(devices)]
    assert devices[0].trials == devices[1].trials != devices[2].trials
    assert winners(reports[0]) == [{"tile": 64, "a": 5, "b": 5, "c": 5}]
    assert len(devices[0].compiled) < 150


def test_a_space_too_large_to_enumerate(db):
    device = Device(tiled_op(**dict.fromkeys("abcdefgh", TEN)))
    (size,) = device.tune(db, [64]).families[0].sizes
    assert size.latency_us <= 1.2 * 18


@pytest.mark.parametrize(
    ("before", "shape"),
    [({}, {"width": 128}), ({"target": "mi300x"}, {}), ({"triton": "3.5.0"}, {}), ({"source": "v0"}, {})],
    ids=["family", "target", "toolchain", "source"],
)
def test_earlier_results_warm_the_start(db, before, shape):
    best = {"tile": 64, "a": 5, "b": 5, "c": 5}
    options = dict(before)
    assert winners(Device(tiled_op(options.pop("source", "v1"), **WIDE), **options).tune(db, [64], shape=shape)) == [
        best
    ]
    device = Device(tiled_op(**WIDE))
    device.tune(db, [64])
    assert best in [candidate.config for candidate in device.compiled[:4]]


@pytest.mark.parametrize(("source", "is_warm"), [("v1.another-contract", True), ("v2", False)])
def test_another_ops_winners_warm_the_start_if_it_runs_the_same_kernel(db, source, is_warm):
    earlier = Device(replace(tiled_op(source, **WIDE), name="twin"))
    with Store(db) as store:
        report = run_campaign(Campaign(workloads=[Workload(op="twin", tokens=[64])]), fleet_of(earlier), store)
    device = Device(tiled_op(**WIDE))
    device.tune(db, [64])
    assert (winners(report)[0] in [candidate.config for candidate in device.compiled[:4]]) == is_warm


def test_the_family_with_most_time_at_stake_goes_first_and_a_heavy_size_gets_more_proposals(db):
    order = []
    device = Device(tiled_op(**WIDE), lambda c, s: order.append(s["width"]) or staircase(c, s))
    device.tune(db, [16], Workload(op="tiled", shape={"width": 32}, tokens=[16, 17], weight=[1, 100]))
    assert [width for width, _ in itertools.groupby(order)][-2:] == [32, 64]
    with Store(db) as store:
        proposals = [t.tokens for t in store.trials(store.subjects("tiled")[1]) if t.stage == "search"][:24]
    assert proposals.count(17) > 2 * proposals.count(16) > 0


def test_what_screen_ruled_out_is_skipped_and_what_spills_waits(db):
    device = Device(tiled_op(a=TEN, b=TEN))
    subject = Subject("tiled", Values(width=64), device.machine.target, Values(triton="3.6.0"))
    builds = [
        Build(Candidate("tiled", Values(tile=tile, a=a, b=b)), "v1", status, "", {"spills": 9})
        for tile, status in ((64, "too_large"), (128, "ok"))
        for a, b in itertools.product(TEN, TEN)
    ]
    with Store(db) as store:
        store.add_builds(subject, builds)
    device.tune(db, [128])
    assert {candidate.config["tile"] for candidate in device.compiled} == {16, 32}
    assert winners(device.tune(db, [128], sampler="grid", patience=1000))[0]["tile"] == 128
    assert 64 not in {candidate.config["tile"] for candidate in device.compiled}


def test_a_repeated_binary_is_not_timed_again(db):
    device = Device(tiled_op(a=[5, 6]), builds=lambda build: replace(build, binary=str(build.candidate.config["tile"])))
    report = device.tune(db, [16])
    assert len(device.trials) == 4
    assert report.families[0].failures["duplicate"]["count"] == 4


def test_timing_modes_are_never_ranked_together(db):
    Device(tiled_op(), lambda c, s: 1 if c["tile"] == 32 else 2).tune(db, [1])
    device = Device(tiled_op(), lambda c, s: 10 if c["tile"] == 64 else 20)
    device.machine = replace(device.machine, timing="events")
    assert winners(device.tune(db, [1])) == [{"tile": 64}]


def test_failures_are_tried_again_only_when_asked(db):
    Device(tiled_op(), builds=lambda b: replace(b, status="timeout") if b.candidate.config["tile"] == 64 else b).tune(
        db, [64]
    )
    assert winners(Device(tiled_op()).tune(db, [64])) != [{"tile": 64}]
    assert winners(Device(tiled_op()).tune(db, [64], options={"retry_failed": True})) == [{"tile": 64}]


@settings(derandomize=True, max_examples=100)
@given(st.integers(1, 100_000), st.integers(1, 100_000))
def test_probes_are_few_and_lie_between(low, high):
    probes = list(probes_between(low, high))
    assert probes == sorted(set(probes))
    assert all(low < tokens < high for tokens in probes)
    assert len(probes) <= 100


def best_between(config, shape):
    best = 16 if shape["tokens"] <= 16 else 64 if shape["tokens"] >= 64 else 32
    return 10 if config["tile"] == best else 60


def test_a_rushed_run_does_not_undo_the_ranges_of_a_thorough_one(db):
    device = Device(tiled_op(), best_between)
    thorough = device.tune(db, [16, 64])
    assert {choice.config["tile"] for choice in served(db, device, range(17, 64))} == {32}
    assert Device(tiled_op(), best_between).tune(db, [16, 64], budget="1ms").snapshot == thorough.snapshot


def test_without_time_to_probe_the_sizes_between_are_no_slower_than_the_default(db):
    device = Device(tiled_op(tile=[32, 16, 64]), best_between)
    device.tune(db, [16])
    device.tune(f"{db}2", [64])
    with Store(db) as store, Store(f"{db}2") as other:
        (subject,) = store.subjects("tiled")
        store.add_trials(1, subject, other.trials(subject))
    device.tune(db, [16, 64], budget="1ms")
    assert {choice.config["tile"] for choice in served(db, device, range(17, 64))} == {32}


def test_a_range_is_not_published_before_its_odd_size_is_checked(db):
    device = Device(tiled_op(tile=[16]))
    final = device.final

    def out_of_time_at_odd_sizes(job, deadline):
        if job.shape["tokens"] % 2:
            raise OutOfTime
        return final(job, deadline)

    device.final = out_of_time_at_odd_sizes
    device.tune(db, [16, 32])
    assert [choice.match for choice in served(db, device, [16, 20, 32])] == ["exact", "near", "exact"]


def test_another_campaigns_pass_does_not_erase_a_wrong_result(db):
    device = Device(tiled_op(), lambda c, s: None if c["tile"] == 64 else 10)
    device.tune(db, [7])
    with Store(db) as store:
        (subject,) = store.subjects("tiled")
        wrong = next(trial for trial in store.trials(subject) if trial.status == "incorrect")
        store.add_trials(1, subject, [replace(wrong, tokens=8, status="ok", samples_us=(1.0,))])
    assert winners(Device(tiled_op(), lambda c, s: 1 if c["tile"] == 64 else 10).tune(db, [8])) == [{"tile": 16}] * 2


def test_a_size_too_slow_for_the_budget_does_not_cost_the_others_their_winners(db):
    device = Device(tiled_op(), lambda config, shape: 1000.0 * shape["tokens"])
    timed = device._timed

    def cut_off(candidate, shape, clock):
        if shape["tokens"] == 100_000:
            raise OutOfTime
        return timed(candidate, shape, clock)

    device._timed = cut_off
    (family,) = device.tune(db, [1, 8, 100_000], budget="30s").families
    assert [size.outcome for size in family.sizes] == ["kept", "kept", OUT_OF_BUDGET]


def test_a_family_that_the_budget_does_not_reach_reports_its_earlier_winners(db):
    device, wide = Device(tiled_op()), Workload(op="tiled", tokens=[16], shape={"width": 128})
    device.tune(db, [16], wide)
    rushed = device.tune(db, [16], wide, budget=1e-6)
    assert [size.outcome for family in rushed.families for size in family.sizes] == ["kept", "kept"]
