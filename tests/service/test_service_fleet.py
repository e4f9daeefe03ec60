"""What a fleet needs of the server: tokens, usage, metrics, logs, limits and workers, through faults."""

import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.usage.counts import MAX_COUNT, MAX_REPORTED
from kernelpick.service import create_app, server
from kernelpick.service.api import usage
from kernelpick.service.middleware.limits import MAX_BODY_BYTES, MAX_DEPTH, MAX_URL_BYTES
from kernelpick.store import Store
from tests.support.harness import KERNELPICK, is_running
from tests.support.postgres import postgres  # noqa: F401
from tests.support.toy import promotion, record, winner

READ, REPORT = "read-4f9c1e", "report-b27d/a0="
TOKENS = {"KERNELPICK_TOKEN": READ, "KERNELPICK_REPORT_TOKEN": REPORT}
QUERY = "/v1/resolve/toy?target=mi355x&tokens=1&hidden=1024"
LOOKUP = {"op": "toy", "target": "mi355x", "shape": {"tokens": 1, "hidden": 1024}}
COUNT = LOOKUP | {"hits": 1, "misses": 0}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def eventually(check, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := check()):
        assert time.monotonic() < deadline, f"not so after {timeout_s} s"
        time.sleep(0.02)
    return result


class Server(httpx.Client):
    """A real server on loopback, and a client that sends the read token. Without `log`, nobody reads its stderr."""

    def __init__(self, db, *options, log=None, port=0, **environment):
        own = {name: value for name, value in os.environ.items() if not name.startswith("KERNELPICK_")}
        command = [*KERNELPICK, "serve", "--port", str(port), *options]
        with log.open("w") if log else contextlib.nullcontext(subprocess.PIPE) as stderr:
            self.process = subprocess.Popen(
                command, stderr=stderr, text=True, env=own | environment | {"KERNELPICK_DB": db}
            )
        self.log = log and log.read_text
        first = eventually(self.log) if log else self.process.stderr.readline()
        assert first.startswith("serving on"), first
        super().__init__(base_url=re.search(r"http://\S+", first)[0], headers=bearer(READ), trust_env=False, timeout=30)

    def __exit__(self, *details):
        super().__exit__(*details)
        with self.process:
            self.process.kill()

    def stop(self):
        self.process.terminate()
        return self.process.wait(15)

    def report(self, *counts):
        return self.post("/v1/usage", json={"counts": counts}, headers=bearer(REPORT))

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"kernelpick_{name}" and labels.items() <= sample.labels.items()
        )

    def status_of(self, head):
        """The answer to a request of which only the head is ever sent."""
        with socket.create_connection(("127.0.0.1", self.base_url.port), timeout=10) as connection:
            connection.sendall(f"{head}\r\nHost: x\r\n\r\n".encode())
            return int(connection.recv(4096).split()[1])

    def workers(self):
        return [int(pid) for pid in re.findall(r"started worker (\d+)", self.log())]

    @contextlib.contextmanager
    def load(self):
        """Yields a count of the statuses of lookups that run meanwhile. A broken connection fails the test."""
        statuses, stop = Counter(), threading.Event()

        def ask():
            while not stop.wait(0.002):
                statuses[self.get(QUERY).status_code] += 1

        with ThreadPoolExecutor() as pool:
            asking = pool.submit(ask)
            try:
                yield statuses
            finally:
                stop.set()
            asking.result()


def stored(db, hidden=1024):
    with Store(db) as store:
        return {
            (row.target, row.shape["tokens"], *row.toolchain.values()): (row.hits, row.misses)
            for row in store.usage()
            if row.op == "toy" and row.shape == {**row.shape, "hidden": hidden, "dtype": "bf16", "fused": False}
        }


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    db = str(folder / "k.db")
    digest = record(db, promotion("mi355x", winner(1, 8)), promotion("mi355x", winner(1, 8), hidden=2048))
    with Server(db, log=folder / "log", **TOKENS) as client:
        client.db, client.digest = db, digest
        yield client


def test_every_route_but_the_probes_needs_its_own_token(api):
    paths = api.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    assert len(routes) >= 10
    for method, path in [*routes, *(("get", path) for path in ("/", "/docs", "/redoc", "/openapi.json"))]:
        answers = [api.request(method, path, headers=bearer(token)) for token in ("wrong", READ, REPORT)]
        refusals = [answer.status_code if answer.status_code in (401, 403) else None for answer in answers]
        expected = {"/healthz": [None] * 3, "/readyz": [None] * 3, "/v1/bundles": [403] * 3}
        expected |= {"/v1/usage": [401, 403, None]} if method == "post" else {}
        assert refusals == expected.get(path, [401, None, 403]), path
    for path in ("/v1/usage/", "/v1/usage%0A", "/v1/%75sage"):
        assert api.post(path, json={"counts": []}).status_code == 403


def test_how_a_token_is_sent_and_refused(api):
    assert api.get(QUERY, auth=("anyone", READ)).status_code == 200
    assert api.get(QUERY, auth=(READ, "")).status_code == 401
    for header in ("", "Bearer", READ, f"Bearer {READ[:-1]}", f"Bearer {READ}0", "Basic !", b"Bearer \xff"):
        refusal = api.get(QUERY, headers={"Authorization": header})
        assert refusal.status_code == 401 and "KERNELPICK_TOKEN" in refusal.text and READ not in refusal.text
        assert "Basic" in refusal.headers["WWW-Authenticate"]
    assert "KERNELPICK_REPORT_TOKEN" in api.post("/v1/usage").text
    assert api.status_of("POST /v1/usage HTTP/1.1\r\nContent-Length: 100") == 401


@pytest.mark.parametrize(
    ("tokens", "reading", "reporting"),
    [((None, None), 200, 200), ((READ, None), 401, 403), ((None, REPORT), 200, 401)],
    ids=["neither", "read", "report"],
)
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_server_that_lacks_a_token(db, tokens, reading, reporting):
    transport = httpx.ASGITransport(create_app(db, token=tokens[0], report_token=tokens[1]))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        assert (await client.get("/v1/ops")).status_code == reading
        status = (await client.post("/v1/usage", json={"counts": []}, headers=bearer(READ))).status_code
        assert status == (202 if reporting == 200 else reporting)


@pytest.mark.parametrize(("read", "report", "message"), [("s3cret", "s3cret", "the same"), ("s3cret é", None, "ASCII")])
def test_unusable_tokens(db, read, report, message):
    with pytest.raises(InputError, match=message) as refusal:
        create_app(db, token=read, report_token=report)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("host", "variable", "no_auth", "listens"),
    [
        ("0.0.0.0", None, False, False),
        ("::", None, False, False),
        ("0.0.0.0", "KERNELPICK_REPORT_TOKEN", False, False),
        ("0.0.0.0", "KERNELPICK_TOKEN", False, True),
        ("0.0.0.0", None, True, True),
        ("::1", None, False, True),
    ],
)
def test_beyond_loopback_a_token_is_required(db, monkeypatch, host, variable, no_auth, listens):
    def never_bind(*_, **__):
        raise OSError("would listen")

    monkeypatch.setattr(socket, "create_server", never_bind)
    if variable:
        monkeypatch.setenv(variable, READ)
    with pytest.raises(InputError, match="would listen" if listens else "KERNELPICK_TOKEN is not set.*--no-auth"):
        server.serve(db, host, 0, print, no_auth=no_auth)


def test_reports_and_lookups_add_up_under_one_key(api):
    shape = {"tokens": 1, "hidden": 2048}
    count = {"op": "toy", "target": "AMD Instinct MI355X", "shape": shape, "hits": 10, "misses": 20}
    bad = [count | change for change in ({"op": "toys"}, {"target": "mi9"}, {"shape": {}}, {"toolchain": "new"})] * 2
    receipt = api.report(count, *bad, count | {"target": "mi355x:256", "shape": shape | {"dtype": "bf16"}})
    assert (receipt.status_code, receipt.json()["accepted"], receipt.json()["rejected"]) == (202, 2, 8)
    assert len(reasons := receipt.json()["reasons"]) == 5 and reasons[0].startswith("counts[1]: unknown op 'toys'")

    for change in ({}, {}, {"tokens": 4}, {"tokens": 9}, {"toolchain": "torch=2.12.0+cu130"}, {"tokens": -1}):
        api.get("/v1/resolve/toy", params={"target": "mi355x"} | shape | change)
    batch = [LOOKUP | {"shape": shape}, LOOKUP | {"shape": shape, "target": "h100"}]
    assert api.post("/v1/resolve", json={"lookups": [*batch, LOOKUP | {"op": "toys"}]}).status_code == 404
    api.post("/v1/resolve", json={"lookups": batch})
    counts = eventually(lambda: ("h100", 1) in (found := stored(api.db, 2048)) and found)
    assert counts == {
        ("mi355x", 1): (23, 40),
        ("mi355x", 4): (1, 0),
        ("mi355x", 9): (0, 1),
        ("mi355x", 1, "2.12.0"): (0, 1),
        ("h100", 1): (0, 1),
    }


def test_a_bad_report(api):
    for hits in (-1, MAX_COUNT + 1, 1.5, True, "1"):
        assert "counts[0].hits" in api.report(COUNT | {"hits": hits}).json()["detail"]
    assert "Did you mean 'misses'" in api.report(COUNT | {"mises": 1}).json()["detail"]
    assert '{"counts": [...]}' in api.post("/v1/usage", json=[], headers=bearer(REPORT)).json()["detail"]
    assert api.report(*[COUNT] * MAX_REPORTED).json()["accepted"] == MAX_REPORTED
    assert f"at most {MAX_REPORTED}" in api.report(*[COUNT] * (MAX_REPORTED + 1)).json()["detail"]


def test_the_buffer_is_bounded_and_loses_nothing_that_it_took(monkeypatch):
    monkeypatch.setattr(usage, "MAX_BUFFERED", 2)
    a, b, c = (usage.Key(op, "cpu", (), ()) for op in "abc")
    database, dropped = SimpleNamespace(up=False, rows=[]), []

    def write(channel, usages):
        if not database.up:
            raise KernelpickError("down")
        if not database.rows:
            buffer.add(a, 5, 0)  # A lookup that arrives during the write.
        database.rows += [(row.op, row.hits, row.misses) for row in usages]
        return len(usages) - 1

    buffer = usage.UsageBuffer(write, lambda *loss: dropped.append(loss))
    assert [buffer.add(key, 1, MAX_COUNT) for key in (a, b, c, a)] == [True, True, False, True]
    buffer.flush()
    database.up = True
    for _ in range(3):
        buffer.flush()
    assert database.rows == [("a", 2, MAX_COUNT), ("b", 1, MAX_COUNT), ("a", 5, 0)]
    assert dropped == [("buffer", 1), ("database", 1), ("database", 0)]


def test_limits(api):
    padded = f"{QUERY}&toolchain=".ljust(MAX_URL_BYTES + 1, "+")
    assert [api.get(url).status_code for url in (padded, f"{padded}+")] == [200, 414]
    head = f"POST /v1/resolve HTTP/1.1\r\nAuthorization: Bearer {READ}\r\nContent-Length: {MAX_BODY_BYTES + 1}"
    assert api.status_of(head) == 413
    for body, too_deep in [
        ("[" * MAX_DEPTH + "]" * MAX_DEPTH, False),
        ("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), True),
        ('{"a":' * 100_000, True),
        ('["\\"' + "[" * 100 + '"]', False),
        ('["\\\\",' + "[" * 100, True),
    ]:
        refusal = api.post("/v1/resolve", content=body, headers={"Content-Type": "application/json"})
        assert (refusal.status_code, "nested" in refusal.text) == (422, too_deep)


def test_metrics(api):
    def counts():
        return [
            api.metric("requests_total", route="/v1/resolve/{op}", status="200"),
            api.metric("requests_total", route="/v1/resolve/{op}", status="404"),
            api.metric("request_seconds_count", route="/v1/resolve/{op}"),
            api.metric("lookups_total", op="toy", match="exact"),
            api.metric("requests_total", route="other"),
        ]

    before = counts()
    for url in (QUERY, QUERY, "/v1/resolve/chosen", "/chosen"):
        api.get(url)
    api.post("/v1/resolve", json={"lookups": [LOOKUP] * 3})
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 1, 3, 5, 1]
    assert api.metric("snapshot_info", digest=api.digest) == api.metric("database_up") == api.metric("ready") == 1
    assert "chosen" not in api.get("/metrics").text


def test_a_request_is_one_line_of_the_log_and_shows_no_token(api):
    api.get(f"/first/{READ}/{REPORT}?token=mistyped", headers={"X-Forwarded-For": b"a\x1b[2J\x85b"})
    api.get("/last%0Aforged")
    log = eventually(lambda: "/last" in (text := api.log()) and text)
    first, last = log.splitlines()[-2:]
    assert " GET /first/***/*** 404 " in first and first.isprintable()
    assert re.fullmatch(r"20\S+Z 127\.0\.0\.1 GET /last%0Aforged 404 [\d.]+ms", last)
    assert not any(secret in log for secret in (READ, REPORT, "mistyped"))


def test_an_unread_log_stops_neither_requests_nor_a_clean_shutdown(db):
    record(db, promotion("mi355x", winner(1, 8)))
    with Server(db) as client:
        for _ in range(100):  # Three times what a pipe holds.
            assert client.get("/" + "x" * 2000).status_code == 404
        time.sleep(0.3)
        assert client.report(COUNT).status_code == 202
        assert client.stop() == 0
    assert stored(db) == {("mi355x", 1): (1, 0)}


@contextlib.contextmanager
def paused(pid):
    """Leaves new connections to the other worker."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_workers_share_metrics_are_replaced_and_end_with_their_parent(db, tmp_path):
    digest = record(db, promotion("mi355x", winner(1, 8)))
    (shared := tmp_path / "shared").mkdir()
    with Server(db, "--workers", "2", "--no-request-log", log=tmp_path / "log", TMPDIR=str(shared)) as client:
        client.headers["Connection"] = "close"
        first, second = eventually(lambda: len(pids := client.workers()) == 2 and pids)
        for url in ("/healthz", QUERY):  # Both must be up before either writes, or one may wait for a paused writer.
            for other in (first, second):
                with paused(other):
                    assert client.get(url).status_code == 200
        assert client.metric("lookups_total") == 2
        eventually(lambda: stored(db) == {("mi355x", 1): (2, 0)})

        # The replacement cannot ask the database, and must still agree with the other worker.
        Path(db).write_bytes(b"damaged " * 100)
        os.kill(first, signal.SIGKILL)
        eventually(lambda: len(client.workers()) == 3)
        with paused(second):
            assert client.get(QUERY).json()["snapshot"] == digest
            assert (client.metric("lookups_total"), client.metric("database_up")) == (3, 0)

        client.process.kill()
        eventually(lambda: not any(map(is_running, client.workers())))
    assert not list(shared.iterdir())
    assert "GET" not in client.log() and "Traceback" not in client.log()


def test_sigkill_at_random_moments_loses_nothing_that_was_written(db):
    digest, moments, port = record(db, promotion("mi355x", winner(1, 8))), random.Random(0), 0
    counts = [COUNT | {"shape": {"tokens": tokens, "hidden": 4096}} for tokens in range(300)]
    written = sent = 0
    for _ in range(2):
        with Server(db, port=port) as client:
            port = client.base_url.port
            assert client.get(QUERY).json()["snapshot"] == digest
            if not written:
                sent += client.report(*counts).is_success
                written = eventually(lambda: stored(db, 4096))["mi355x", 0][0]
            # Usage is written once a second.
            threading.Timer(moments.uniform(0.8, 1.3), client.process.kill).start()
            with contextlib.suppress(httpx.TransportError):
                while True:
                    sent += 1
                    assert client.report(*counts).status_code == 202
                    written = max(written, stored(db, 4096)["mi355x", 0][0])
        assert written <= stored(db, 4096)["mi355x", 0][0] <= sent


def test_postgresql_is_down_at_the_start_and_restarts_under_load(postgres, tmp_path):  # noqa: F811
    digest = record(postgres.url, promotion("mi355x", winner(1, 8)))
    postgres.stop()
    with Server(postgres.url, "--workers", "2", log=tmp_path / "log") as client:
        routes = ("/readyz", "/v1/snapshot", f"/v1/snapshots/{shipped().digest}", "/v1/campaigns", QUERY)
        assert {client.get(route).status_code for route in routes} == {client.report(COUNT).status_code} == {503}
        built_in = client.get("/v1/resolve/router_projection?target=h100&tokens=1&hidden=7168&experts=896")
        assert built_in.json()["snapshot"] == shipped().digest
        assert (client.get("/healthz").status_code, client.metric("ready")) == (200, 0)
        postgres.start()
        eventually(lambda: client.metric("ready") and client.metric("database_up"))

        with client.load() as statuses:
            postgres.stop(crash=True)
            eventually(lambda: client.get("/readyz").json() == {"status": "degraded", "snapshot": digest})
            assert client.get("/v1/snapshot").status_code == 200
            refusal = client.get("/v1/campaigns")
            assert refusal.status_code == 503
            postgres.start()
            digest = record(postgres.url, promotion("mi355x", winner(1, 8, block=256)))
            eventually(lambda: client.get("/readyz").json() == {"status": "ok", "snapshot": digest})
        assert client.stop() == 0
        assert not any(map(is_running, client.workers()))
    assert statuses.keys() == {200}
    # A write whose commit was cut off may be repeated.
    assert statuses[200] <= stored(postgres.url)["mi355x", 1][0] < 2 * statuses[200]
    assert postgres.cluster.password not in client.log() + refusal.text


def test_schemathesis_finds_no_server_error(db, tmp_path):
    with Server(db, "--no-request-log") as client:
        checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
        options = ["--checks", checks, "--seed", "1", "--max-examples", "15", "--phases", "examples,fuzzing"]
        done = subprocess.run(
            [sys.executable, "-m", "schemathesis.cli", "run", str(client.base_url.join("/openapi.json")), *options],
            cwd=tmp_path,
            env=os.environ | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert client.metric("requests_total", route="/v1/usage") > 10 and client.metric("lookups_total") > 0
