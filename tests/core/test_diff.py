from dataclasses import replace

from kernelpick.core.lookup.diff import Gain, diff
from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.core.snapshot.trial import Trial
from tests.support.in_process import run, run_json
from tests.support.simulated import Device, tiled_op
from tests.support.toy import ROWS, candidate, promotion, record, snapshot, winner, with_variant

OLD = promotion("mi355x", winner(1, 8, us=6.0), winner(9, 16, us=6.0, block=256))
NEW = promotion("mi355x", winner(1, 4, us=6.0), winner(5, 16, us=4.0, block=256))


def spans(result):
    return [(change.low, change.high, str(change.old), str(change.new)) for change in result.changes]


def timed(block, us, tokens=1, source="rows-1", **details):
    return Trial(candidate("rows", block=block), source, tokens, "ok", samples_us=(us,), **details)


def test_only_the_ranges_whose_candidate_changed_are_listed():
    same = promotion("h100", winner(1, 8))
    result = diff(snapshot(OLD, same), snapshot(NEW, same))
    assert spans(result) == [(5, 8, "rows(block=128)", "rows(block=256)")]
    assert (result.changes[0].gains, result.notes) == ([], [])  # One was timed at 8, the other at 5.


def test_a_new_winner_is_set_against_each_default_that_it_replaces():
    tuned = snapshot(promotion("mi355x", winner(1, 64)))
    assert spans(diff(snapshot(), tuned)) == [
        (1, 16, "default rows(block=64)", "rows(block=128)"),
        (17, 64, "default tiles(tile=16)", "rows(block=128)"),
    ]
    assert spans(diff(tuned, snapshot()))[0] == (1, 16, "rows(block=128)", "default rows(block=64)")


def test_a_gain_comes_from_the_best_evidence():
    old, new = (snapshot(promotion("mi355x", winner(1, 1, us=us, block=b))) for b, us in ((64, 6.0), (128, 4.0)))
    quick = [timed(64, 9.0, timing="graph"), timed(128, 3.0, timing="graph")]
    heat = [timed(64, 5.0, heat="a"), timed(128, 4.0, heat="a")]

    def gains(old, trials):
        return diff(old, new, lambda subject: trials).changes[0].gains

    assert gains(old, heat + quick) == [Gain(1, 5.0, 4.0, paired=True)]
    assert gains(old, quick) == [Gain(1, 6.0, 4.0)]
    assert gains(snapshot(), quick) == [Gain(1, 9.0, 3.0)]
    for unlike in ({"timing": "eager"}, {"timing": "graph", "source": "rows-0"}, {"timing": "graph", "tokens": 2}):
        assert gains(snapshot(), [timed(64, 9.0, **unlike), quick[1]]) == []


def test_a_time_from_another_toolchain_or_target_gives_no_gain():
    new = promotion("mi355x", winner(1, 8, us=4.0, block=256))
    for old in (promotion("mi350x", winner(1, 8)), promotion("mi355x", winner(1, 8), toolchain={"triton": "3.5.0"})):
        [change] = diff(snapshot(old), snapshot(new, old)).changes
        assert (str(change.old), change.gains) == ("borrowed rows(block=128)", [])


def test_results_tell_the_gain_over_pytorch_alone():
    def results(torch_us):
        return {"sizes": [3, {"tokens": 1, "latency_us": 5.0, "torch_us": torch_us}]}

    for target, gains in (("cpu", [Gain(1, 20.0, 5.0)]), ("mi355x", [])):
        # A later promotion, of another candidate, happened to time the same.
        live, later = (promotion(target, winner(1, 1, block=block)) for block in (128, 256))
        history = [(later, {"sizes": 3}), (live, results(20.0)), (later, results(99.0))]
        found = diff(snapshot(), snapshot(live), promotions=lambda subject, history=history: history)
        assert found.changes[0].gains == gains


def test_an_upgrade_that_only_renames_hashes_changes_no_range():
    renamed = replace(OLD, winners=[replace(each, source="new.hash") for each in OLD.winners])
    upgraded, edited = (Snapshot([with_variant(ROWS, source="new.hash", former=f)], [renamed]) for f in ("rows-1", ""))
    for result in (diff(snapshot(OLD), upgraded), diff(upgraded, snapshot(OLD))):
        assert (result.changes, result.notes) == ([], ["op toy has another description"])
    assert len(diff(snapshot(OLD), edited).changes) == 2


def test_other_differences_are_noted():
    old = promotion("mi355x", winner(1, 8))
    new = replace(promotion("mi355x", winner(1, 8, us=4.0)), barred=[(candidate("plain"), "plain-1")])
    result = diff(snapshot(old), Snapshot([with_variant(ROWS, source="rows-2")], [new]))
    assert result.changes == []
    assert [note.rpartition(": ")[2] for note in result.notes] == [
        "rows",
        "plain() is now barred",
        "the same winners, with other timings",
    ]


def test_the_commands(db):
    assert "no database" in run("snapshot", "rollback", "--db", db, status=2).stderr
    first = record(db, promotion("mi355x", winner(1, 8, us=6.0)))
    second = record(db, promotion("mi355x", winner(1, 8, us=4.0, block=256)))
    [change] = run_json("snapshot", "diff", "--db", db)["changes"]
    assert (change["old"]["config"], change["new"]["config"]) == ({"block": 128}, {"block": 256})
    assert [(gain["tokens"], gain["speedup"]) for gain in change["gains"]] == [(1, 1.5), (8, 1.5)]
    assert run_json("snapshot", "rollback", "--db", db) == {"snapshot": first, "replaced": second}
    listed = run_json("snapshot", "list", "--db", db)["snapshots"]
    assert [entry["digest"] for entry in listed] == [shipped().digest, first, second, first]
    assert [entry["live"] for entry in listed] == [False, False, False, True]
    assert "0.67x at 8 (4.00 -> 6.00 us)" in run("snapshot", "diff", second[:6], first[:6], "--db", db).stdout


def test_a_campaigns_gain_over_the_default_comes_from_its_finals(db):
    Device(tiled_op()).tune(db, [128], sampler="grid")
    result = run_json("snapshot", "diff", "--db", db)
    [change] = result["changes"]
    assert (change["old"]["role"], change["old"]["config"]) == ("default", {"tile": 16})
    assert change["gains"] == [{"tokens": 128, "old_us": 96.0, "new_us": 26.0, "speedup": 3.6923, "paired": True}]
    assert result["notes"] == ["op tiled is new"]
