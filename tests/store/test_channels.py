# ruff: noqa: F811 - the fixtures are imported.
"""Channels, what is pending, gates and pruning."""

import random
import time
from datetime import timedelta

import pytest

from kernelpick.core import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot import places
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.imported.rows import ImportedRow
from kernelpick.core.snapshot.overrides import Override
from kernelpick.core.values import Values
from kernelpick.store import Store, bundle, composing, heartbeats
from kernelpick.store.backends import Access
from kernelpick.store.members import View
from tests.support.engine_files import GEMM, GEMM_FILE, GEMM_HEADER, gemm_row, write
from tests.support.in_process import run, run_json
from tests.support.mock_server import eventually
from tests.support.postgres import any_db  # noqa: F401
from tests.support.rollout import block, tune
from tests.support.toy import ROWS, begin, candidate, promotion, snapshot, subject, winner, with_variant


def test_a_channel_is_stable_with_its_own_changes_laid_over_it(any_db):
    tune(any_db, {128: 5.0}, "canary")
    tune(any_db, {256: 4.0})
    tune(any_db, {256: 4.0}, hidden=2048)
    tune(any_db, {64: 4.0}, hidden=4096, publish=False)
    assert [block(any_db, "canary", hidden=n) for n in (1024, 2048, 4096)] == [128, 256, None]
    assert block(any_db) == 256

    canary = run_json("snapshot", "list", "--channel", "canary", "--db", any_db)["live"]
    assert run_json("snapshot", "promote", "canary", "--db", any_db)["snapshot"] == canary
    assert [block(any_db, hidden=n) for n in (1024, 2048, 4096)] == [128, 256, None]
    assert "no change" in run("snapshot", "promote", "canary", "--db", any_db).stdout
    tune(any_db, {64: 3.0})
    assert block(any_db, "canary") == 64


def test_each_channel_rolls_back_its_own(any_db):
    tune(any_db, {128: 5.0}, "canary")
    second = tune(any_db, {256: 5.0}, "canary")
    tune(any_db, {256: 4.0}, hidden=2048)
    run("snapshot", "rollback", "--channel", "canary", "--db", any_db)
    assert [block(any_db, "canary"), block(any_db, "canary", hidden=2048)] == [128, 256]
    with Store(any_db) as store:
        assert (store.on("canary").held_back(), store.held_back()) == ({subject()}, set())
    (change,) = run_json("snapshot", "diff", "--channel", "canary", "--db", any_db)["changes"]
    assert (change["old"]["config"], change["new"]["config"]) == ({"block": 256}, {"block": 128})

    run("snapshot", "promote", "canary", "--db", any_db)
    run("snapshot", "rollback", "--db", any_db)
    assert [block(any_db), block(any_db, "canary"), block(any_db, hidden=2048)] == [None, None, 256]
    run("snapshot", "rollback", second[:8], "--channel", "canary", "--db", any_db)
    assert [block(any_db), block(any_db, "canary")] == [None, 256]


def test_a_promotion_may_go_by_way_of_a_third_channel(db):
    tune(db, {128: 5.0}, "canary")
    assert "Valid: canary, stable" in run("snapshot", "promote", "canary", "staging", "--db", db, status=2).stderr
    assert "is empty" in run("snapshot", "promote", "canary", "", "--db", db, status=2).stderr
    run("snapshot", "start", "staging", "--db", db)
    run("snapshot", "promote", "canary", "staging", "--db", db)
    assert [block(db, name) for name in ("canary", "staging", "stable")] == [128, 128, None]
    run("snapshot", "promote", "staging", "--db", db)
    tune(db, {256: 4.0})
    assert [block(db, name) for name in ("canary", "staging", "stable")] == [256] * 3


def test_an_unknown_channel_is_refused_with_the_known_ones(db):
    tune(db, {128: 5.0}, "canary")
    for command in (
        "snapshot list",
        "snapshot diff",
        "snapshot rollback",
        "snapshot pending",
        "snapshot publish",
        "report",
        "ops",
    ):
        said = run(*command.split(), "--channel", "canry", "--db", db, status=2).stderr
        assert "Did you mean 'canary'? Valid: canary, stable" in said
        assert "bad channel" in run(*command.split(), "--channel", "../x", "--db", db, status=2).stderr


def test_imports_and_bundles_keep_to_their_channel(db, tmp_path):
    tune(db, {128: 5.0}, "canary")
    tune(db, {256: 4.0})
    table = write(tmp_path / GEMM_FILE, GEMM_HEADER, gemm_row(16))
    canary = run_json("import", table, "--channel", "canary", "--db", db)["snapshot"]
    run("export", "--format", "aiter", "-o", tmp_path / "out", "--db", db, status=2)
    run("export", "--format", "bundle", "-o", tmp_path / "b.json", "--channel", "canary", "--db", db)
    assert run_json("import", tmp_path / "b.json", "--db", tmp_path / "other.db")["snapshot"] == canary
    assert run_json("import", tmp_path / "b.json", "--db", db)["snapshot"] == canary


def test_pending_names_the_campaigns_and_a_publish_says_what_it_takes_along(db, tmp_path, caplog):
    live = tune(db, {128: 5.0})
    tune(db, {256: 4.0, 128: 5.0}, name="held", publish=False)
    pending = run_json("snapshot", "pending", "--db", db)
    assert (pending["old"], pending["origins"]) == (live, ["campaign held (run 2 on mi355x, 1 family)"])
    assert [gain["speedup"] for gain in pending["changes"][0]["gains"]] == [1.25, 1.25]
    assert (block(db), caplog.text) == (128, "")
    tune(db, {128: 5.0}, name="other", hidden=2048)
    assert "took along what was held: campaign held" in caplog.text and "other" not in caplog.text
    tune(db, {64: 1.0}, name="held again", publish=False)
    said = run("import", write(tmp_path / GEMM_FILE, GEMM_HEADER, gemm_row(16)), "--db", db).stderr
    assert "took along what was held: campaign held again" in said


def test_a_gate_names_the_sizes_that_are_slower_or_cannot_be_compared(any_db, tmp_path):
    live, gate = tune(any_db, {128: 5.0}), ("--db", any_db, "--max-regression")
    tune(any_db, {256: 5.5, 128: 5.0}, "canary")
    for command in ("pending", "promote"):
        said = run("snapshot", command, "canary", *gate, "5%", status=1).stderr
        assert "10.0% slower at tokens=1 (5.00 -> 5.50 us)" in said and "slower at tokens=8" in said
    tune(any_db, {256: 1.0}, hidden=2048, publish=False)
    run("import", write(tmp_path / GEMM_FILE, GEMM_HEADER, gemm_row(16)), "--no-publish", "--db", any_db)
    said = run("snapshot", "publish", *gate, "0.5", status=1).stderr
    assert "hidden=2048" in said and "cannot be compared at tokens 1 to 8" in said
    assert f"{GEMM} K=64 N=512 on gfx950:256: cannot be compared at tokens 1 to 16" in said
    assert run_json("snapshot", "list", "--db", any_db)["live"] == live
    for bad in ("5", "-1%", "nan", "soon"):
        assert "such as 2%" in run("snapshot", "publish", *gate, bad, status=2).stderr
    run("snapshot", "promote", "canary", *gate, "11%")
    assert [block(any_db), block(any_db, hidden=2048)] == [256, None]


@pytest.mark.parametrize("most", [1, places.MAX_PLACES])
def test_a_gate_names_the_winners_that_an_edited_variant_leaves_stale(db, monkeypatch, most):
    monkeypatch.setattr(places, "MAX_PLACES", most)
    for module in ("composing", "documents", "history", "standing"):
        monkeypatch.setattr(f"kernelpick.store.{module}.shipped", lambda: Snapshot(()))
    tune(db, {128: 5.0})
    tune(db, {128: 5.0}, hidden=2048)
    with Store(db, channel="canary") as store:
        begin(store, with_variant(ROWS, source="rows-2"))
        store.publish("an edit")
    said = run("snapshot", "promote", "canary", "--max-regression", "5%", "--db", db, status=1).stderr
    assert said.count("cannot be compared at tokens 1 to 8, since rows was edited") == 2


def test_a_promotion_brings_the_shipped_winners_that_were_tried_in_the_channel(db, monkeypatch):
    run("snapshot", "start", "canary", "--db", db)
    upgraded = snapshot(promotion("mi355x", winner(1, 8)))
    for module in ("composing", "documents", "history", "standing"):
        monkeypatch.setattr(f"kernelpick.store.{module}.shipped", lambda: upgraded)
    run("snapshot", "publish", "--channel", "canary", "--db", db)
    assert [block(db), block(db, "canary")] == [None, 128]
    assert run_json("snapshot", "promote", "canary", "--db", db)["snapshot"] == upgraded.digest
    assert [block(db), block(db, "canary")] == [128, 128]


def test_prune_keeps_what_is_needed_and_a_rollback_still_goes_further(any_db):
    digests = [tune(any_db, {128: us}) for us in (9.0, 8.0, 7.0, 6.0, 5.0, 4.0)]
    canary = tune(any_db, {256: 3.0}, "canary")
    with Store(any_db) as store:
        store.note_fetched([digests[0]])
        documents = {digest: store.snapshot(digest).to_json() for digest in (*digests, canary)}
    options = "--rollbacks", 1, "--keep", digests[1][:8], "--db", any_db
    planned = run_json("snapshot", "prune", "--dry-run", *options)
    assert "no snapshot's digest" in run("snapshot", "prune", "--keep", "0000", *options, status=2).stderr
    assert run_json("snapshot", "prune", *options) == planned | {"dry_run": False}
    with Store(any_db) as store:
        left = {digest: snapshot.to_json() for digest in documents if (snapshot := store.snapshot(digest))}
        assert left == {digest: text for digest, text in documents.items() if digest not in digests[2:4]}
        assert store.prune(1, timedelta(0)).removed == sorted(digests[:2])
        assert store.rollback(digests[2])[1].digest == store.live_snapshot().digest == digests[2]


def test_a_run_is_running_while_its_heart_beats(any_db, monkeypatch):
    monkeypatch.setattr(heartbeats, "BEAT_S", 0.05)
    monkeypatch.setattr(heartbeats, "SILENT_S", 0.5)
    with Store(any_db) as watcher:
        with Store(any_db) as store:
            begin(store)
            time.sleep(0.6)
            eventually(lambda: watcher.campaigns()[0]["status"] == "running")
        eventually(lambda: watcher.campaigns()[0]["status"] == watcher.progress().status == "interrupted")


def test_composing_by_family_gives_what_composing_everything_does(db, tmp_path, monkeypatch):
    """Through random histories, with parts so small that they are cut and joined all the time."""
    monkeypatch.setattr(places, "MAX_PLACES", 3)
    shipped = Snapshot(())
    for module in ("composing", "documents", "history", "standing"):
        monkeypatch.setattr(f"kernelpick.store.{module}.shipped", lambda: shipped)
    dice, target = random.Random(1), parse_target("mi355x")

    def promote(store):
        own = winner(1, 8, block=dice.choice([64, 128, 256]))
        store.promote(
            begin(store), promotion(dice.choice(["mi355x", "h100"]), own, hidden=256 * dice.randint(1, 9)), {}
        )

    def add_rows(store):
        families = [Values(N=dice.randint(2, 12), K=64) for _ in range(3)]
        entries = ((dice.choice([16, 32]), Values(kernelId=dice.randrange(3))),)
        store.import_bundles(
            [], None, [ImportedRow(GEMM, f, target, entries, latency_us=1 + dice.random()) for f in families]
        )

    def forbid(store):
        op, banned = dice.choice([("toy", candidate("rows", block=64)), (GEMM, candidate("aiter", kernelId=1))])
        if held := [each.name for each, owner, _ in store.overrides() if owner == store.channel]:
            store.undo_override("forbid", held[0])
        else:
            store.override(Override("forbid", op, target, Values(), banned, "a test"))

    steps = [promote, add_rows, lambda store: store.publish("a test")] * 3
    steps += [forbid, lambda store: store.on("stable").promote_channel("canary")]
    steps += [lambda store: store.rollback(dice.choice(store.history()).digest)]
    with Store(db, channel="canary") as canary:
        canary.start_channel()
        stores, cuts = [canary, canary.on("stable")], set()
        for _ in range(40):
            dice.choice(steps)(dice.choice(stores))
            for store in stores:
                with store._database.transaction(Access.READ) as connection:
                    whole = composing.draft(connection, store._shelf, View.live(store.channel), None, ())
                live = Snapshot.from_json(store.live_snapshot().to_json(), "it")
                plain = Snapshot(live.ops.values(), live.promotions, overrides=live.overrides)
                assert live.digest == whole.digest == plain.digest
                cuts.add(len(whole.manifest.leaves))
        with Store(tmp_path / "replica.db") as replica:
            replica.import_bundles([bundle.read(canary.export_bundle()[0].encode(), "it")])
            assert replica.compose().digest == canary.compose().digest
    assert len(cuts) > 3


def test_there_is_a_limit_to_channels(db, monkeypatch):
    monkeypatch.setattr("kernelpick.store.publishing.MAX_CHANNELS", 2)
    tune(db, {128: 5.0}, "canary")
    with pytest.raises(InputError, match="2 channels already"):
        tune(db, {128: 5.0}, "third")
