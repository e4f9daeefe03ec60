# ruff: noqa: F811 - the fixtures are imported.
import contextlib
import resource
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.core.snapshot.trial import Build, Trial
from kernelpick.store import Store, backends
from kernelpick.store.database import Database
from tests.support.harness import KERNELPICK, ROOT
from tests.support.in_process import run
from tests.support.postgres import any_db, postgres  # noqa: F401
from tests.support.simulated import Device, staircase, tiled_op
from tests.support.toy import begin, candidate, promotion, record, subject, winner

TUNED = promotion("mi355x", winner(1, 8))


def trial(tokens, detail=""):
    return Trial(candidate("plain"), "plain-1", tokens, "ok", detail)


def test_sixteen_writers_that_start_together_on_a_new_database_lose_nothing(any_db):
    command = [sys.executable, "-m", "tests.support.store_load", any_db, "16", "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    with Store(any_db) as store:
        assert sum(p.subject.op == "toy" for p in store.live_snapshot().promotions) == 32
        assert [campaign["status"] for campaign in store.campaigns()] == ["finished"] * 16
        for hidden in (1, 2):
            assert sorted(each.tokens for each in store.trials(subject(hidden=hidden))) == list(range(1, 17))
        assert [(each.hits, each.misses) for each in store.usage()] == [(32, 64)]
        entries = store.history()
        assert [entry.previous for entry in entries] == [None, *(entry.id for entry in entries[:-1])]


def test_writers_outlast_restarts_and_each_row_is_written_once(postgres):
    written, stopping = [0] * 4, False

    def write(store, number):
        campaign = begin(store)
        while not stopping:
            store.add_trials(campaign, subject(hidden=1 + number), [trial(written[number])])
            store.promote(campaign, promotion("mi355x", winner(1, 8), hidden=1 + number), {})
            written[number] += 1

    def await_progress():
        before = list(written)
        while not all(now > then + 1 for now, then in zip(written, before, strict=True)):
            assert [writer.result() for writer in writers if writer.done()] == []
            time.sleep(0.01)

    with Store(postgres.url) as store, ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, store, number) for number in range(4)]
        try:
            for crash in (False, True):
                await_progress()
                postgres.stop(crash)
                postgres.start()
            await_progress()
        finally:
            stopping = True
        for number, writer in enumerate(writers):
            writer.result()
            assert [each.tokens for each in store.trials(subject(hidden=1 + number))] == list(range(written[number]))
        assert postgres.execute("SELECT count(*) FROM promotions") == [(sum(written),)]


def test_a_tune_outlasts_a_restart(postgres, caplog):
    restart = threading.Timer(0.3, postgres.start)

    def latency_us(config, shape):
        if len(device.trials) == 2 and not restart.ident:
            postgres.stop()
            restart.start()
        return staircase(config, shape)

    device = Device(tiled_op(), latency_us)
    report = device.tune(postgres.url, [128], sampler="grid")
    restart.join()
    assert "trying again" in caplog.text
    with Store(postgres.url) as store:
        assert (report.problems, report.snapshot) == ([], store.live_digest())
        searched = [each.candidate for each in store.trials(*store.subjects("tiled")) if each.stage != "final"]
        assert searched == [tried for tried, _ in device.trials]


def test_a_commit_whose_answer_is_lost_is_not_doubled(postgres, monkeypatch):
    transaction, calls = Database.transaction, []

    @contextlib.contextmanager
    def losing_every_other_answer(self, access):
        with transaction(self, access) as connection:
            yield connection
        calls.append(access)
        if len(calls) % 2:
            raise backends.Unreachable("lost")

    monkeypatch.setattr("kernelpick.store.database._RETRY_S", 0)
    with Store(postgres.url) as store:
        monkeypatch.setattr(Database, "transaction", losing_every_other_answer)
        campaign = begin(store)
        store.add_trials(campaign, subject(), [trial(1)])
        store.add_builds(subject(), [Build(candidate("plain"), "plain-1", "ok")])
        store.promote(campaign, TUNED, {})
        store.publish("a test")
    assert len(calls) == 10
    for table in ("ops", "campaigns", "trials", "builds", "promotions", "publications WHERE kind = 'publish'"):
        assert postgres.execute(f"SELECT count(*) FROM {table}") == [(1,)]


def test_a_server_is_told_of_an_outage_at_once_and_a_tuner_when_its_patience_ends(postgres, caplog):
    digest = record(postgres.url, TUNED)
    with Store(postgres.url) as serving, Store(postgres.url, patience_s=0.5) as tuning:
        postgres.stop()
        start = time.monotonic()
        for call in (serving.live_digest, lambda: begin(tuning)):
            with pytest.raises(KernelpickError, match=r"cannot reach.*server is up") as failure:
                call()
            assert postgres.cluster.password not in f"{failure.value} {caplog.text}"
        assert 0.5 <= time.monotonic() - start < 20
        assert caplog.text.count("trying again") == 1
        postgres.start()
        assert serving.live_digest() == digest


def test_a_server_that_never_answers_times_out(monkeypatch):
    pytest.importorskip("psycopg")
    monkeypatch.setitem(backends._POSTGRES_OPTIONS, "connect_timeout", "2")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        start = time.monotonic()
        with pytest.raises(KernelpickError, match=r"cannot reach.*timeout"):
            Store(f"postgres://me@127.0.0.1:{silent.getsockname()[1]}/k")
    assert time.monotonic() - start < 20


def test_a_wrong_password_is_never_printed(postgres):
    address = postgres.url.partition("@")[2]
    done = run("snapshot", "list", "--json", "--db", f"postgresql://tester:hunter2@{address}", status=1)
    assert "authentication failed" in done.stderr and "hunter2" not in done.stdout + done.stderr
    for url in (f"tester@{address}?password=hunter2&sslpassword=hunter2", f"tester:a@hunter2@{address}"):
        with pytest.raises(KernelpickError) as refusal:
            Store(f"postgresql://{url}")
        assert "hunter2" not in str(refusal.value)


def test_another_programs_postgres_database_is_refused_untouched(postgres):
    postgres.execute("CREATE TABLE users (id int)")
    with pytest.raises(InputError, match="another program's"):
        Store(postgres.url)
    assert postgres.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [("users",)]


def test_a_read_only_postgres_is_read_but_not_written(postgres):
    digest = record(postgres.url, TUNED)
    postgres.execute(f"ALTER DATABASE {postgres.name} SET default_transaction_read_only = on")
    with Store(postgres.url) as store:
        with pytest.raises(InputError, match=r"read-only.*may write"):
            store.rollback()
        assert store.live_snapshot().digest == digest


def test_postgres_saying_that_its_disk_is_full_is_reported_and_not_retried(postgres, caplog):
    digest = record(postgres.url, TUNED)
    postgres.execute(
        "CREATE FUNCTION refuse() RETURNS trigger AS 'BEGIN RAISE disk_full; END' LANGUAGE plpgsql;"
        "CREATE TRIGGER refuse BEFORE INSERT ON publications EXECUTE FUNCTION refuse()"
    )
    with pytest.raises(KernelpickError, match="Free space"):
        record(postgres.url, promotion("h100", winner(1, 8)))
    with Store(postgres.url) as store:
        assert (store.live_digest(), caplog.text) == (digest, "")


def test_a_file_that_cannot_grow_is_left_intact(db, tmp_path):
    record(db, TUNED)
    with Store(tmp_path / "gpu.db") as source:
        source.add_trials(begin(source), subject(), [trial(n, "x" * 1000) for n in range(300)])
        (tmp_path / "bundle").write_text(source.export_bundle()[0])
    before = Path(db).read_bytes()
    command = [*KERNELPICK, "import", tmp_path / "bundle", "--db", db]

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 50_000,) * 2)

    done = subprocess.run(command, preexec_fn=fill_the_disk, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "Free space" in done.stderr
    assert Path(db).read_bytes() == before
    with Store(db) as store:
        store.add_trials(1, subject(), [trial(1)])
        assert store.trials(subject()) == [trial(1)]
