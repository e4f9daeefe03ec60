# ruff: noqa: F811 - the fixtures are imported.
import contextlib
import math
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import resources
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from kernelpick.core import InputError
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.snapshot.trial import Build, Trial
from kernelpick.store import Store, bundle, migrate, tables
from kernelpick.store.database import REVISIONS
from kernelpick.store.location import parse_url
from tests.support.postgres import any_db  # noqa: F401
from tests.support.toy import ROWS, TOY, begin, candidate, promotion, record, subject, winner, with_variant

CANDIDATE = candidate("rows", block=128)
TUNED = promotion("mi355x", winner(1, 8), barred=[candidate("rows", block=64)])


@contextlib.contextmanager
def connect(db):
    with sa.create_engine(parse_url(db), poolclass=sa.NullPool).begin() as connection:
        yield connection


def execute(db, script):
    with connect(db) as connection:
        for statement in script.split("; "):
            connection.exec_driver_sql(statement)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("since", [None, "0001"], ids=["new", "upgraded"])
def test_the_migrations_make_the_tables(any_db, since):
    if since:
        with connect(any_db) as connection:
            migrate.upgrade(connection, str(resources.files("kernelpick.migrations")), since)
    Store(any_db).close()
    with connect(any_db) as connection:
        context = MigrationContext.configure(connection, opts={"compare_type": True})
        assert compare_metadata(context, tables.metadata) == []
        assert context.get_current_revision() == REVISIONS[-1]


@pytest.mark.parametrize("name", ["new/folder/k.db", "100% odd?#é.db"])
def test_first_use_creates_a_database_that_answers_for_the_built_in_ops(tmp_path, name):
    assert Store.if_present(tmp_path / name) is None
    with Store(tmp_path / name) as store:
        assert store.live_snapshot().digest == store.compose().digest == shipped().digest
    assert (tmp_path / name).is_file()


def test_trials_and_builds_come_back_as_they_went_in(any_db):
    trials = [
        Trial(CANDIDATE, "rows-1", 2**35, "ok", samples_us=(3.0, 1.0, 2.0), stage="final", heat="a", timing="graph"),
        Trial(CANDIDATE, "rows-1", 1, "incorrect", "a NaN in row 3", errors={"worst": math.inf}),
    ]
    build = Build(CANDIDATE, "rows-1", "ok", resources={"vgprs": 44}, binary="abc")
    with Store(any_db) as store:
        campaign = begin(store)
        store.add_trials(campaign, subject(), trials)
        store.add_builds(subject(), [build])
        store.end_campaign(campaign, "finished")
    with Store(any_db if "://" in any_db else f"sqlite:///{any_db}") as store:
        assert (store.subjects("toy"), store.trials(subject())) == ([subject()], trials)
        for other in (subject("mi350x"), subject(dtype="e4m3fn"), subject(toolchain={"triton": "3.9.0"})):
            assert store.trials(other) == []
        assert store.builds(subject("gfx950")) == [build]
        assert store.builds(subject("gfx942")) == store.builds(subject(toolchain={"triton": "3.9.0"})) == []
        [run] = store.campaigns()
        assert (run["status"], run["trials"]) == ("finished", {"ok": 1, "incorrect": 1})
        assert run["finished_at"].endswith("+00:00")


def test_only_publishing_changes_what_is_live_and_old_snapshots_stay(any_db):
    first = record(any_db, TUNED)
    better = promotion("mi355x", winner(1, 8, block=256))
    assert record(any_db, better, publish=False) == first
    with Store(any_db) as store:
        assert store.promotion(subject()) == better
        second = store.publish("better")
        assert store.publish("again").digest == store.live_digest() == second.digest != first
        assert store.live_snapshot().promotions_of("toy", subject().family) == [better]
        assert store.snapshot(first).promotions_of("toy", subject().family) == [TUNED]
        assert store.live_snapshot().ops.keys() == {"toy", *shipped().ops}
        assert store.snapshot("0" * 64) is None
    assert record(any_db, TUNED) == first


def test_the_latest_description_of_an_op_stands(any_db):
    with Store(any_db) as store:
        for spec in (TOY, with_variant(ROWS, source="rows-2"), TOY):
            begin(store, spec)
            assert store.compose().ops["toy"].variants["rows"].source == spec.variants["rows"].source


def test_an_upgrade_takes_over_from_a_recorded_description(any_db):
    built_in = shipped().ops["router_projection"]
    with Store(any_db) as store:
        begin(store, replace(built_in, summary="edited"))
        assert store.compose().ops[built_in.name].summary == "edited"
        execute(any_db, "UPDATE ops SET shipped = 'an older release'")
    with Store(any_db) as store:
        assert store.compose().ops[built_in.name].summary == built_in.summary


def test_what_no_reader_could_load_is_not_published(any_db):
    digest = record(any_db, TUNED)
    with pytest.raises(InputError, match="bad winner"):
        record(any_db, promotion("mi355x", winner(1, 8), winner(4, 9)))
    with Store(any_db) as store:
        assert store.live_snapshot().digest == digest


def test_nuls_and_floats_that_are_not_finite_do_not_fail_a_write(any_db):
    trial = Trial(CANDIDATE, "rows-1", 1, "error", "a\0b\udc80", (math.nan,), {"worst": -math.inf, "rms": math.nan})
    timeless = replace(winner(1, 8), latency_us={1: math.nan, 8: 5.0})
    with Store(any_db) as store:
        campaign = store.begin_campaign({"name": "a\0b"}, "mi355x", {}, [TOY])
        store.add_trials(campaign, subject(), [trial])
        store.add_builds(subject(), [Build(CANDIDATE, "rows-1", "compile_error", "\0", {"occupancy": math.inf})])
        store.promote(campaign, promotion("mi355x", timeless), {"example": "a\0b", "floor_us": math.inf})
        [stored] = store.trials(subject())
        assert (stored.detail, stored.errors["worst"]) == (r"a\x00b\udc80", -math.inf)
        assert math.isnan(stored.errors["rms"]) and math.isnan(stored.samples_us[0])
        assert store.builds(subject())[0].resources == {"occupancy": math.inf}
        assert store.results(subject()) == [{"example": "a\0b", "floor_us": math.inf}]
        [published] = store.publish("a\0b").promotions_of("toy", subject().family)
        assert published.winners[0].latency_us == {8: 5.0}


def test_a_database_of_the_first_revision_upgrades_whole(any_db, tmp_path):
    recent, trial = str(tmp_path / "recent.db"), Trial(CANDIDATE, "rows-1", 1, "ok", samples_us=(2.0,))
    build, better = Build(CANDIDATE, "rows-1", "ok"), promotion("mi355x", winner(1, 8, block=256))
    first, second = record(recent, TUNED), record(recent, better, promotion("h100", winner(1, 8)))
    with Store(recent) as store:
        store.add_trials(1, subject(), [trial, trial])
        store.add_builds(subject(), [build])
        campaigns, documents = store.campaigns(), [store.snapshot(digest).to_json() for digest in (first, second)]
    execute(recent, "DELETE FROM publications WHERE kind = 'shipped'; DELETE FROM snapshots WHERE id = 1")
    with connect(recent) as source, connect(any_db) as old:
        migrate.upgrade(old, str(resources.files("kernelpick.migrations")), "0001")
        schema = sa.MetaData()
        schema.reflect(old)
        for table in schema.sorted_tables:
            if table.name != "alembic_version":
                columns = [tables.metadata.tables[table.name].c[c.name] for c in table.c if c.name != "id"]
                rows = source.execute(sa.select(*columns).order_by(sa.text("id"))).mappings().all()
                if table.name == "snapshots":
                    rows = [{**row, "document": text} for row, text in zip(rows, documents, strict=True)]
                old.execute(table.insert(), rows)

    with Store(any_db) as store, Store(tmp_path / "other.db") as other:
        assert (store.trials(subject()), store.builds(subject())) == ([trial, trial], [build])
        assert store.campaigns() == campaigns
        assert store.compose().digest == store.live_snapshot().digest == second
        assert [entry.digest for entry in store.history()] == [shipped().digest, first, second]
        assert other.import_bundles([bundle.read(store.export_bundle()[0].encode(), "it")], "a test").snapshot == second
        for earlier in (first, shipped().digest):
            store.rollback()
            assert store.publish("again").digest == earlier
        store.rollback(second)
        assert store.promotion(subject()) == better


ALEMBIC = "CREATE TABLE users (id); CREATE TABLE alembic_version (version_num); INSERT INTO alembic_version VALUES "


@pytest.mark.parametrize(
    ("is_ours", "harm", "message"),
    [
        (True, "UPDATE alembic_version SET version_num = '9999'", "'9999', newer.*Upgrade kernelpick"),
        (True, "DROP TABLE trials", "no table trials.*backup"),
        (True, "UPDATE snapshots SET manifest = substr(manifest, 9)", "damaged"),
        (True, "UPDATE pieces SET content = (SELECT min(content) FROM pieces)", "damaged.*its hash"),
        (True, "DELETE FROM pieces", "damaged.*backup"),
        (True, "DELETE FROM snapshots", "lost its live snapshot.*snapshot publish"),
        (True, "UPDATE promotions SET winners = '[{'", "damaged row.*backup"),
        (True, lambda data: data[: len(data) // 2], "malformed.*backup"),
        (True, lambda data: b"name: a campaign\n" * 50, "not a database"),
        (False, "CREATE TABLE users (id)", "another program's"),
        (False, "CREATE VIEW answer AS SELECT 42", "another program's"),
        (False, ALEMBIC + "('0001')", "another program's"),
        (False, ALEMBIC + "('ae1027a6acf')", "another program's"),
    ],
)
def test_a_database_that_cannot_be_used_is_refused_untouched(db, tmp_path, is_ours, harm, message):
    if is_ours:
        record(db, TUNED)
    if callable(harm):
        Path(db).write_bytes(harm(Path(db).read_bytes()))
    else:
        execute(db, harm)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message) as refusal, Store(db) as store:
        store.live_snapshot()
        store.publish("a test")
    assert db in str(refusal.value)
    assert contents(tmp_path) == before


@contextlib.contextmanager
def unprivileged():
    """Root may write anywhere, so it stands in as `nobody`."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_an_unwritable_database_is_read_but_not_written():
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        digest = record(folder / "k.db", TUNED)
        (folder / "k.db").chmod(0o444)
        folder.chmod(0o555)
        before = contents(folder)
        with unprivileged(), Store(folder / "k.db") as store:
            assert store.live_snapshot().digest == digest
            with pytest.raises(InputError, match=r"readonly.*permissions"):
                begin(store)
            for new in ("new.db", "below/new.db"):
                with pytest.raises(InputError, match="another with --db"):
                    Store(folder / new)
        assert contents(folder) == before


def test_a_read_only_url_leaves_no_trace(db, tmp_path, monkeypatch):
    digest = record(db, TUNED)
    monkeypatch.chdir(tmp_path)
    with Store.if_present(f"sqlite:///file:{db}?mode=ro&uri=true") as store:
        assert store.live_digest() == digest
        with pytest.raises(InputError, match="readonly"):
            begin(store)
    assert list(tmp_path.iterdir()) == [Path(db)]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        (".", "must be a file"),
        ("sqlite://", "must be a file"),
        ("file/k.db", "file is not a folder"),
        ("x" * 300, "too long"),
        ("sqlite://k.db/x", "sqlite:///PATH"),
        ("sqlite:///k.db?timeout=soon", "sqlite:///PATH"),
        ("nosuch://me:secret@/k?password=secret", "no driver"),
        ("://me:secret@", "cannot be read"),
        ("postgresql:/me:secret@/k", "cannot be read"),
        ("dbname=k password=secret", "cannot be read"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_location_is_refused(tmp_path, monkeypatch, location, message):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    with pytest.raises(InputError, match=message) as refusal:
        Store(location)
    assert "secret" not in str(refusal.value)
    assert contents(tmp_path) == {"file": b""}


def test_threads_that_start_together_on_new_databases_lose_nothing(tmp_path):
    def write(n):
        with Store(tmp_path / f"{n % 4}.db") as store:
            store.add_trials(begin(store), subject(), [Trial(CANDIDATE, "rows-1", n, "ok")])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(write, range(16)))
    for first in range(4):
        with Store(tmp_path / f"{first}.db") as store:
            assert sorted(trial.tokens for trial in store.trials(subject())) == list(range(first, 16, 4))
