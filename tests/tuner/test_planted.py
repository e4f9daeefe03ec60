"""Campaigns with real child processes, over candidates that are wrong, or that raise, abort, hang or fault."""

import functools

import pytest
import torch

from kernelpick.store import Store
from kernelpick.tuner import Campaign, Workload, tune
from kernelpick.tuner.child.check import Case
from tests.support import planted
from tests.support.harness import PLANTED, stored_trials, write_campaign
from tests.support.in_process import run, run_json


def tune_planted(db, device, op="planted", timeout=60, tokens=(4,), **workload):
    campaign = Campaign(budget="2m", timeout=timeout, workloads=[Workload(op=op, tokens=list(tokens), **workload)])
    return tune(campaign, db, modules=[PLANTED], devices="cpu" if device == "cpu" else 0)


def failures(db, op="planted"):
    trials = stored_trials(db, op)
    return {next(iter(t.candidate.config.values()), t.candidate.variant): t for t in trials if t.status != "ok"}


def winner(report):
    size = report.families[0].sizes[0]
    return size.variant, size.config


def test_fast_but_wrong_candidates_are_stored_with_their_cause_and_lose(db, device):
    report = tune_planted(db, device, variants=["honest", "cheat"])
    assert winner(report) == ("honest", {"cost": 3})
    failed = failures(db)
    causes = {
        "drops_remainder": "is off by",
        "ruins_a_row": "is off by 0.01 at [3,",
        "one_nan": "1 of 64 elements that are not finite",
        "writes_nothing": "64 of 64 elements",
        "changes_input": "weight is an input, and was changed",
        "remembers": "when run again on changed inputs",
    }
    assert failed.keys() == causes.keys()
    for trick, cause in causes.items():
        assert failed[trick].status == "incorrect"
        assert cause in failed[trick].detail
    assert failed["ruins_a_row"].errors["worst"] > failed["ruins_a_row"].errors["worst_tolerance"]
    op, wrong = planted.PLANTED, failed["ruins_a_row"]
    again = Case(op, op.spec.shape({"tokens": 4}), device, wrong.errors["seed"])
    assert (
        again.check(functools.partial(op.runs["cheat"], wrong.candidate.config)).errors.items() < wrong.errors.items()
    )
    with Store(db) as store:
        assert '"cheat",{' not in store.live_snapshot().to_json()


def test_candidates_that_raise_abort_and_hang_cost_only_themselves(db):
    report = tune_planted(db, "cpu", timeout=4, variants=["honest", "broken", "hangs"])
    assert winner(report) == ("honest", {"cost": 3})
    assert {how: (trial.status, trial.detail.split(": ")[0]) for how, trial in failures(db).items()} == {
        "raises": ("error", "RuntimeError"),
        "aborts": ("crash", "the process was killed by SIGABRT"),
        "exits": ("crash", "the process exited with status 0"),
        "hangs": ("timeout", "no answer within the timeout of 4 s"),
    }
    assert {cause: f["count"] for cause, f in report.families[0].failures.items()} == {
        "crash": 2,
        "error": 1,
        "timeout": 1,
    }


@pytest.mark.gpu
def test_a_campaign_survives_a_device_side_assert_and_a_failed_capture(db):
    report = tune_planted(db, "cuda", variants=["asserts", "honest", "synchronises"])
    assert winner(report) == ("honest", {"cost": 3})
    failed = failures(db)
    assert {name: trial.status for name, trial in failed.items()} == {"asserts": "fault", "synchronises": "error"}
    assert report.timing == "graph"


@pytest.mark.gpu
def test_kernels_two_microseconds_apart_rank_correctly(db):
    assert winner(tune_planted(db, "cuda", variants=["close"])) == ("close", {"cost": 3})


@pytest.mark.gpu
def test_events_rank_short_kernels_as_graphs_do():
    from kernelpick.tuner.child.timing import GpuTimer

    def sample_us(graphs, cost):
        timer = GpuTimer(1 << 20, 1 << 30, graphs)
        replay = timer.record(torch.cuda._sleep, [(cost * 2000,)] * 32)
        return min(timer.sample_us(replay, 32) for _ in range(5))

    stream = torch.cuda.current_stream()
    try:
        for graphs in (True, False):
            assert sample_us(graphs, 3) < sample_us(graphs, 5)
    finally:
        torch.cuda.set_stream(stream)


def test_in_place_inputs_start_fresh_for_every_check(db, device):
    report = tune_planted(db, device, op="in_place")
    assert winner(report) == ("add", {"cost": 1})
    assert not failures(db, "in_place")


def test_when_all_fail_there_is_no_winner_and_the_causes_are_grouped(db, tmp_path):
    campaign = write_campaign(tmp_path, {"op": "all_wrong", "tokens": [4]})
    done = run("tune", campaign, "--db", db, "--module", PLANTED, "--devices", "cpu", status=1)
    assert "failed, incorrect: 2" in done.stdout
    assert "every candidate failed" in done.stderr
    choice = run_json("resolve", "all_wrong", "--target", "cpu", "tokens=4", "--db", db)
    assert (choice["match"], choice["evidence"]) == ("default", "none")
    assert "wrong result" in choice["reason"]


def test_a_default_found_wrong_is_served_at_no_size(db):
    tune_planted(db, "cpu", op="wrong_default")
    for tokens in (1, 4, 5000):
        assert (
            run_json("resolve", "wrong_default", "--target", "cpu", f"tokens={tokens}", "--db", db)["variant"]
            == "honest"
        )


def test_a_size_whose_inputs_cannot_be_made_blames_no_candidate(db):
    report = tune_planted(db, "cpu", tokens=[4, 10**7], variants=["honest"])
    small, large = report.families[0].sizes
    assert small.config == {"cost": 3}
    assert "MemoryError: too many tokens" in large.outcome
    assert report.problems
    assert not failures(db)
