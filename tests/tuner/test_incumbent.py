"""Ops that compete with an engine's own kernel, and ops that dispatch to others."""

import itertools
import math
import time
from collections import Counter
from dataclasses import replace

import pytest

from kernelpick.core.spec.op import VariantSpec
from kernelpick.core.values import Candidate, Values
from kernelpick.store import Store
from kernelpick.tuner import Campaign, Workload, tune
from kernelpick.tuner.child.jobs import FirstCallJob, TrialJob
from kernelpick.tuner.executors import runner
from kernelpick.tuner.executors.process import ChildLost, OutOfTime
from kernelpick.tuner.promotion.report import family_result
from kernelpick.tuner.scheduler import turn
from kernelpick.tuner.workflows.revalidation import revalidate_on
from kernelpick.tuner.workflows.tuning import run_campaign
from tests.support import layered
from tests.support.simulated import Device, against_an_engine, fleet_of, tiled_op

ENGINE = Candidate("engine", Values())


def owners(family):
    return {tokens: span["variant"] for span in family.ranges for tokens in range(span["low"], span["high"] + 1)}


def test_the_incumbent_is_the_baseline_and_in_every_final_however_far_behind(db):
    device = Device(against_an_engine(), lambda c, s: 500 if not c else 10 + (c["tile"] == 16) * (s["tokens"] - 40) / 5)
    (family,) = device.tune(db, [1, 128]).families
    assert (family.baseline, family.sizes[-1].speedup, family.sizes[-1].torch_us) == ("engine", 50, None)
    assert len(family.ranges) == 2 and len(device.finals) > 10
    assert all(ENGINE in entrants for entrants, _ in device.finals)


def test_a_challenger_gets_only_the_sizes_at_which_it_beats_the_incumbent(db):
    device = Device(
        against_an_engine(), lambda c, s: 10 if not c else 9.9 if 32 < s["tokens"] <= 64 else 8, noise=0.002
    )
    won = owners(device.tune(db, [1, 128]).families[0])
    assert list(won) == list(range(1, 129))
    assert {won[tokens] for tokens in range(33, 65)} == {"engine"}
    assert {won[tokens] for tokens in (*range(1, 33), *range(70, 129))} == {"tiled"}


def test_a_holder_that_only_ties_a_new_incumbent_gives_the_size_back(db):
    assert Device(against_an_engine(), lambda c, s: 8 if c else 10).tune(db, [8]).families[0].sizes[0].config
    (size,) = Device(against_an_engine(source="v2"), lambda c, s: 8 if c else 8.05).tune(db, [8]).families[0].sizes
    assert size.variant == "engine"


@pytest.mark.parametrize("at", [1, 48, 128])
@pytest.mark.parametrize("status", ["incorrect", "error", "timeout"])
def test_where_the_incumbent_fails_nothing_is_promoted_and_the_report_says_why(db, status, at):
    class Failing(Device):
        def _timed(self, candidate, shape, clock):
            trial = super()._timed(candidate, shape, clock)
            fails = (candidate, shape["tokens"]) == (ENGINE, at)
            return replace(trial, status=status, detail="no luck", samples_us=()) if fails else trial

    for _ in range(2):
        report = Failing(against_an_engine(), lambda c, s: 5 if c else 10).tune(db, [1, 128])
        assert (report.families[0].ranges, len(report.problems)) == ([], 2)
        assert all(f"the incumbent engine failed at tokens={at} ({status}: no luck" in line for line in report.problems)
    mended = Device(against_an_engine(), lambda c, s: 5 if c else 10).tune(db, [1, 128])
    assert not mended.problems and owners(mended.families[0]) == dict.fromkeys(range(1, 129), "tiled")


def test_an_incumbent_that_is_not_installed_costs_no_time_and_no_earlier_winner(db):
    first = Device(against_an_engine(), lambda c, s: 5 if c else 10).tune(db, [8])
    device = Device(against_an_engine("json.absent"))
    report = device.tune(db, [8], Workload(op="tiled", shape={"width": 1}, tokens=[8]))
    assert ["needs json.absent, which is not installed" in line for line in report.problems] == [True] * 2
    assert (device.compiled, device.trials, report.families[0].ranges) == ([], [], first.families[0].ranges)


def test_a_gap_that_there_is_no_time_for_goes_to_the_incumbent(db):
    class Rushed(Device):
        def _timed(self, candidate, shape, clock):
            if shape["tokens"] not in (3, 17, 65, 128):
                raise OutOfTime
            return super()._timed(candidate, shape, clock)

    device = Rushed(against_an_engine(), lambda c, s: 10 if not c else 20 if s["tokens"] == 65 else 5 + c["tile"] / 16)
    ranges = device.tune(db, [3, 17, 65, 128]).families[0].ranges
    found = [(span["low"], span["high"], span["variant"]) for span in ranges]
    assert found == [(3, 17, "tiled"), (18, 127, "engine"), (128, 128, "tiled")]


@pytest.mark.parametrize(("engine_us", "owner"), [(10, "tiled"), (5.8, "engine")])
def test_a_crossover_that_there_is_no_time_to_find_goes_to_one_that_beats_the_incumbent_throughout(
    db, monkeypatch, engine_us, owner
):
    def latency_us(config, shape):
        return engine_us if not config else 5 if (config["tile"] == 16) == (shape["tokens"] < 40) else 6

    monkeypatch.setattr(turn, "EFFORT", replace(turn.EFFORT, ranges_until=0))
    won = owners(Device(against_an_engine(), latency_us).tune(db, [16, 64]).families[0])
    assert {won[tokens] for tokens in range(18, 64)} == {owner} and won[16] == won[64] == "tiled"


class Layered(Device):
    """`layer` takes 5 us in the engine up to 64 tokens and 50 beyond, and 20 in our parts."""

    def __init__(self, part_us=lambda c, s: c["tile"], **options):
        super().__init__(tiled_op(), part_us, **options)
        whole = against_an_engine(name="layer", parts=["tiled"])
        whole = replace(whole, variants={"engine": whole.variants["engine"], "ours": VariantSpec("ours", "v1", {})})
        self.machine = replace(self.machine, ops={"tiled": self.spec, "layer": whole})
        self.jobs = []

    def trial(self, job, deadline):
        self.jobs.append(job)
        return super().trial(job, deadline)

    def final(self, job, deadline):
        self.jobs.append(job)
        return super().final(job, deadline)

    def _timed(self, candidate, shape, clock):
        if candidate.variant == "tiled":
            return super()._timed(candidate, shape, clock)
        latency_us = 20 if candidate != ENGINE else 5 if shape["tokens"] <= 64 else 50
        blank = super()._timed(Candidate("tiled", Values(tile=16)), shape, clock)
        return replace(blank, candidate=candidate, samples_us=(latency_us,) * len(clock))

    def tune_both(self, db, **options):
        return self.tune(db, [1, 8], Workload(op="layer", tokens=[4, 512], weight=1000), **options)

    def ops_in_turn(self):
        return [op for op, _ in itertools.groupby(job.op for job in self.jobs)]


def test_a_whole_goes_after_its_parts_and_is_joined_from_one_token_before_it_is_probed(db):
    device = Layered()
    report = device.tune_both(db, options={"publish": False})
    assert device.ops_in_turn() == ["tiled", "layer"]
    won = owners(report.families[1])
    assert list(won) == list(range(1, 513))
    assert {won[tokens] for tokens in range(1, 65)} == {"engine"}
    assert {won[tokens] for tokens in range(65, 513)} == {"ours"}
    sizes = list(dict.fromkeys(job.shape["tokens"] for job in device.jobs if job.op == "layer"))
    assert sizes[:5] == [1, 4, 512, 5, 6] and len(sizes) < 24


@pytest.mark.parametrize(
    ("small_us", "large_us", "wanted"),
    [(30, 19.9, ["ours", "ours"]), (30, 19, ["ours", "engine"]), (20, 20, ["engine", "engine"])],
)
def test_a_whole_that_has_won_a_size_keeps_those_where_it_is_level(db, small_us, large_us, wanted):
    class Level(Layered):
        def _timed(self, candidate, shape, clock):
            trial, latency_us = super()._timed(candidate, shape, clock), small_us if shape["tokens"] <= 64 else large_us
            return replace(trial, samples_us=(latency_us,) * len(clock)) if candidate == ENGINE else trial

    won = owners(Level().tune_both(db).families[1])
    assert [won[1], won[512]] == wanted


def test_a_wholes_trials_are_reused_only_while_its_parts_winners_stand(db):
    Layered().tune_both(db)
    again = Layered()
    again.tune_both(db)
    assert again.jobs == []
    changed = Layered(lambda c, s: 1 if c["tile"] == 64 else 16)
    changed.tune(db, [100], Workload(op="layer", tokens=[4]))
    assert {1, 4, 512} <= {job.shape["tokens"] for job in changed.jobs if job.op == "layer"}


def test_revalidation_renews_a_whole_after_its_parts(db):
    Layered().tune_both(db)
    device = Layered(triton="3.7.0")
    with Store(db) as store:
        assert not revalidate_on(fleet_of(device), store).report.problems
    assert device.ops_in_turn() == ["tiled", "layer"]


def test_time_is_kept_for_a_whole_and_it_waits_for_parts_on_other_devices(db):
    slots = []

    def note(bench, campaign, store, slot):
        time.sleep(0.1)
        slots.append((bench.plan.spec.name, round(slot.length_s, -1)))
        return family_result(bench, {}, [])

    workloads = [Workload(op="layer", tokens=[1]), Workload(op="tiled", tokens=[1])]
    with Store(db) as store:
        run_campaign(Campaign(workloads=workloads, budget=200), fleet_of(Layered()), store, tune_family=note)
        assert slots[0] == ("tiled", 140)
        run_campaign(Campaign(workloads=workloads), fleet_of(Layered(), Layered()), store, tune_family=note)
    assert [name for name, _ in slots] == ["tiled", "layer"] * 2


def test_first_calls_stop_the_clock_and_are_made_again_only_in_a_new_child(monkeypatch):
    clock, asked = [0.0], []

    class Slow(Device):
        def measure(self, job, timeout_s, deadline, cancelled):
            asked.append((type(job), timeout_s, deadline))
            clock[0] += 40 * isinstance(job, FirstCallJob)
            if job.candidate != ENGINE:
                raise ChildLost("fault", "", job.candidate)

    monkeypatch.setattr(runner.time, "monotonic", lambda: clock[0])
    device, job = runner.Runner(Slow(against_an_engine()), 5), TrialJob("tiled", Values(tokens=1), ENGINE, math.inf)
    for candidate in (ENGINE, ENGINE, Candidate("tiled", Values(tile=16)), ENGINE):
        device.trial(replace(job, candidate=candidate), 10)
    first = (FirstCallJob, 300, math.inf)
    # The deadline moves by the first calls, and the child is killed only once as much again has passed.
    assert (asked, device.first_calls_s) == ([first, *[(TrialJob, 5, 90)] * 3, first, (TrialJob, 5, 130)], 80)


def test_a_real_layer_runs_its_parts_new_winners_and_imports_its_engine_once(db, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERED_LOG", str(log := tmp_path / "log"))
    workloads = [Workload(op="layer", tokens=[2]), Workload(op="part", tokens=[1, 2])]
    campaign = Campaign(workloads=workloads, timeout=layered.IMPORT_S - 1)
    report = tune(campaign, db, modules=[layered.__file__], devices="cpu", publish=False)
    layer, part = report.families
    assert (owners(layer), owners(part), layer.failures) == ({1: "ours", 2: "ours"}, {1: "fast", 2: "fast"}, {})
    said = Counter(log.read_text().split())
    assert (said.keys(), said["import"]) == ({"import", "fast"}, 1)
