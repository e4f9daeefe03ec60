import contextlib
import math
import os
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from kernelpick.core import InputError
from kernelpick.core.snapshot import shipped
from kernelpick.core.trial import Build, Trial
from kernelpick.store import Store, tables
from kernelpick.store.database import REVISIONS
from tests.toy import ROWS, TOY, begin, candidate, promotion, record, subject, winner, with_variant

CANDIDATE = candidate("rows", block=128)
TUNED = promotion("mi355x", winner(1, 8), barred=[candidate("rows", block=64)])


def execute(db, script):
    with contextlib.closing(sqlite3.connect(db)) as connection:
        connection.executescript(script)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_the_migrations_make_the_tables(db):
    Store(db).close()
    with sa.create_engine(f"sqlite:///{db}", poolclass=sa.NullPool).connect() as connection:
        context = MigrationContext.configure(connection, opts={"compare_type": True})
        assert compare_metadata(context, tables.metadata) == []
        assert context.get_current_revision() == REVISIONS[-1]


@pytest.mark.parametrize("name", ["new/folder/k.db", "100% odd?#é.db"])
def test_first_use_creates_a_database_that_answers_for_the_built_in_ops(tmp_path, name):
    assert Store.if_present(tmp_path / name) is None
    with Store(tmp_path / name) as store:
        assert store.live_snapshot().digest == store.compose().digest == shipped().digest
    assert (tmp_path / name).is_file()


def test_trials_and_builds_come_back_as_they_went_in(db):
    trials = [
        Trial(CANDIDATE, "rows-1", 2**35, "ok", samples_us=(3.0, 1.0, 2.0), stage="final", heat="a", timing="graph"),
        Trial(CANDIDATE, "rows-1", 1, "incorrect", "a NaN in row 3", errors={"worst": math.inf}),
    ]
    build = Build(CANDIDATE, "rows-1", "ok", resources={"vgprs": 44}, binary="abc")
    with Store(db) as store:
        campaign = begin(store)
        store.add_trials(campaign, subject(), trials)
        store.add_builds(subject(), [build])
        store.end_campaign(campaign, "finished")
    with Store(f"sqlite:///{db}") as store:
        assert (store.subjects("toy"), store.trials(subject())) == ([subject()], trials)
        for other in (subject("mi350x"), subject(dtype="e4m3fn"), subject(toolchain={"triton": "3.9.0"})):
            assert store.trials(other) == []
        assert store.builds(subject("gfx950")) == [build]
        assert store.builds(subject("gfx942")) == store.builds(subject(toolchain={"triton": "3.9.0"})) == []
        [run] = store.campaigns()
        assert (run["status"], run["trials"]) == ("finished", {"ok": 1, "incorrect": 1})
        assert run["finished_at"].endswith("+00:00")


def test_only_publishing_changes_what_is_live_and_old_snapshots_stay(db):
    first = record(db, TUNED)
    better = promotion("mi355x", winner(1, 8, block=256))
    assert record(db, better, publish=False) == first
    with Store(db) as store:
        assert store.promotion(subject()) == better
        second = store.publish("better")
        assert store.publish("again").digest == store.live_digest() == second.digest != first
        assert store.live_snapshot().promotions_of("toy", subject().family) == [better]
        assert store.snapshot(first).promotions_of("toy", subject().family) == [TUNED]
        assert store.live_snapshot().ops.keys() == {"toy", *shipped().ops}
        assert store.snapshot("0" * 64) is None
    assert record(db, TUNED) == first


def test_the_latest_description_of_an_op_stands(db):
    with Store(db) as store:
        for spec in (TOY, with_variant(ROWS, source="rows-2"), TOY):
            begin(store, spec)
            assert store.compose().ops["toy"].variants["rows"].source == spec.variants["rows"].source


def test_an_upgrade_takes_over_from_a_recorded_description(db):
    built_in = shipped().ops["router_projection"]
    with Store(db) as store:
        begin(store, replace(built_in, summary="edited"))
        assert store.compose().ops[built_in.name].summary == "edited"
        execute(db, "UPDATE ops SET shipped = 'an older release'")
        assert store.compose().ops[built_in.name].summary == built_in.summary


def test_what_no_reader_could_load_is_not_published(db):
    digest = record(db, TUNED)
    with pytest.raises(InputError, match="bad winner"):
        record(db, promotion("mi355x", winner(1, 8), winner(4, 9)))
    with Store(db) as store:
        assert store.live_snapshot().digest == digest


ALEMBIC = "CREATE TABLE users (id); CREATE TABLE alembic_version (version_num); INSERT INTO alembic_version VALUES "


@pytest.mark.parametrize(
    ("is_ours", "harm", "message"),
    [
        (True, "UPDATE alembic_version SET version_num = '9999'", "'9999', newer.*Upgrade kernelpick"),
        (True, "DROP TABLE trials", "no table trials.*backup"),
        (True, "UPDATE snapshots SET document = substr(document, 9)", "damaged"),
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


WRITER = """
import sys
from kernelpick.store import Store
from tests.toy import promotion, record, winner
print(flush=True)
sys.stdin.read()
for step in range(4):
    record(sys.argv[1], promotion("mi355x", winner(1, 8), hidden=1024 * int(sys.argv[2]) + step))
    with Store(sys.argv[1]) as store:
        assert "toy" in store.live_snapshot().ops
"""


def test_processes_that_start_together_on_a_new_database_lose_nothing(db):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parent.parent}
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", WRITER, db, n], **options)) for n in "123"
        ]
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            writer.stdin.close()
        assert [writer.wait() for writer in writers] == [0, 0, 0]
    with Store(db) as store:
        assert sum(p.subject.op == "toy" for p in store.live_snapshot().promotions) == len(store.campaigns()) == 12


def test_so_do_threads_on_several(tmp_path):
    def write(n):
        with Store(tmp_path / f"{n % 4}.db") as store:
            store.add_trials(begin(store), subject(), [Trial(CANDIDATE, "rows-1", n, "ok")])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(write, range(16)))
    for first in range(4):
        with Store(tmp_path / f"{first}.db") as store:
            assert sorted(trial.tokens for trial in store.trials(subject())) == list(range(first, 16, 4))
