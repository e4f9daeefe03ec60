"""Channels, uploads and exports over HTTP, and a tuner that works through them."""

import io
import socket
import tarfile
import threading
import time
from datetime import timedelta

import httpx
import jsonschema
import pytest

from kernelpick.core import InputError, KernelpickError
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.snapshot.trial import Trial
from kernelpick.resolver import Resolver
from kernelpick.store import Store, bundle, heartbeats
from kernelpick.store.remote import RemoteStore
from tests.support.engine_files import GEMM, GEMM_FILE, GEMM_HEADER, gemm_row, write
from tests.support.harness import server
from tests.support.in_process import run, run_json
from tests.support.mock_server import eventually, mock_server
from tests.support.released import released
from tests.support.rollout import block, tune
from tests.support.toy import begin, candidate, promotion, snapshot, subject, winner

WRITE = {"Authorization": "Bearer writes"}
ASKED = {"target": "mi355x", "tokens": 8, "hidden": 1024}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """Its snapshots are large enough to be cut by family."""
    folder = tmp_path_factory.mktemp("release")
    db = str(folder / "k.db")
    run("import", write(folder / GEMM_FILE, GEMM_HEADER, *(gemm_row(16, n=n) for n in range(2, 200))), "--db", db)
    tune(db, {128: 5.0, 64: 6.0})
    tune(db, {256: 4.0}, "canary")
    settings = {"KERNELPICK_WRITE_TOKEN": "writes", "KERNELPICK_WRITE_CHANNEL": "canary"}
    with server(db, **settings) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        client.db, client.url = db, url
        yield client


@pytest.fixture
def tuner(monkeypatch):
    monkeypatch.setenv("KERNELPICK_WRITE_TOKEN", "writes")


def test_lookups_usage_and_pages_keep_to_their_channel(api, monkeypatch):
    answers = [api.get("/v1/resolve/toy", params=ASKED | more).json() for more in ({}, {"channel": "canary"})]
    assert [answer["config"]["block"] for answer in answers] == [128, 256]
    assert list(api.get("/v1/channels").json()["channels"]) == ["stable", "canary"]
    monkeypatch.setenv("KERNELPICK_CHANNEL", "canary")
    with Resolver(api.url, poll_s=None, timeout_s=60) as resolver:
        assert resolver.resolve("toy", **ASKED).to_dict() == answers[1]
        resolver.resolve("toy", **ASKED | {"hidden": 192})
    assert Resolver(api.url, poll_s=None, timeout_s=60, channel="stable").digest == answers[0]["snapshot"]
    eventually(lambda: "hidden=192" in api.get("/?channel=canary").text)
    assert "hidden=192" not in api.get("/").text
    page = api.get("/which", params={"channel": "canary", "op": "toy", "shape": "tokens=8 hidden=1024"}).text
    assert "block=256" in page and "channel=canary&#39;" in page and 'href="snapshots?channel=canary"' in page

    for path in ("/v1/resolve/toy", "/v1/snapshot", "/v1/ops", "/v1/export/aiter", "/snapshots"):
        refusal = api.get(path, params={"channel": "canry"})
        assert (refusal.status_code, "Valid: canary, stable" in refusal.text) == (404, True)
    with pytest.raises(InputError, match="Valid: canary, stable"):
        Resolver(api.url, channel="canry", timeout_s=60)
    with mock_server(snapshot()) as old, pytest.raises(InputError, match="knows no channels"):
        Resolver(old.url, timeout_s=60)


def test_the_snapshot_fits_its_schema_and_its_fetch_is_noted(api):
    run("force", "toy", "--target", "h100", "hidden=1024", "tokens=1", "--reason", "a test", "--db", api.db)
    described, document = api.get("/openapi.json").json(), api.get("/v1/export/snapshot?target=h100").json()
    schema = described["paths"]["/v1/snapshot"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema.validate(document, schema | described)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document | {"architectures": {"sm_90": {"promotions": []}}}, schema | described)
    tune(api.db, {128: 5.0}, hidden=512)
    with Store(api.db) as store:
        eventually(lambda: store.prune(0, timedelta(1), dry_run=True).kept.get(document["digest"]) == "fetched lately")


def test_the_released_resolver_follows_the_server_and_obeys_overrides(api, tmp_path):
    family, why = ("toy", "--target", "gfx950", "hidden=2048"), ("--reason", "a test", "--db", api.db)
    tune(api.db, {128: 5.0, 256: 6.0}, hidden=2048)
    run("forbid", *family, "tokens=8", *why)
    digest = run_json("force", *family, "tokens=2", "--variant", "tiles", *why)["snapshot"]
    eventually(lambda: api.get("/readyz").json()["snapshot"] == digest)
    script = f"""
from kernelpick.resolver import Resolver
resolver = Resolver(sys.argv[1], timeout_s=60, poll_s=None)
choices = [resolver.resolve("toy", target="mi355x", tokens=n, hidden=2048) for n in (8, 2)]
choices.append(resolver.resolve({GEMM!r}, target="mi355x", tokens=16, N=77, K=64))
resolver.flush()
pinned = Resolver(sys.argv[1], timeout_s=60, pin=resolver.digest, cache_dir="other")
print(json.dumps([pinned.digest, [[c.variant, c.config.get("block"), c.evidence] for c in choices]]))
"""
    expected = [["rows", 256, "measured"], ["tiles", None, "imported"], ["aiter", None, "imported"]]
    assert released(tmp_path, script, api.url) == [digest, expected]
    assert "a test" in api.get("/snapshots").text.partition('id="overrides"')[2]


def test_an_upload_needs_its_token_and_channel_is_bounded_and_may_be_repeated(api, tmp_path):
    tune(tmp_path / "gpu.db", {64: 1.0}, hidden=4096)
    with Store(tmp_path / "gpu.db") as store:
        text = store.export_bundle()[0]

    def upload(content=text, channel="canary", headers=WRITE):
        return api.post("/v1/bundles", params={"channel": channel}, content=content, headers=headers)

    assert (upload(headers={}).status_code, upload(channel="stable").status_code) == (401, 403)
    for bad, cause in ((text[:-9], "cut short"), (text.replace('"summary"', '"module":"os","summary"'), "unknown key")):
        assert (upload(bad).status_code, cause in upload(bad).text) == (422, True)
    with socket.create_connection(("127.0.0.1", api.base_url.port), timeout=30) as connection:
        head = "POST /v1/bundles HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer writes"
        connection.sendall(f"{head}\r\nContent-Length: {bundle.MAX_UPLOAD_BYTES + 1}\r\n\r\n".encode())
        assert b" 413 " in connection.recv(4096)
    assert block(api.db, "canary", hidden=4096) is None
    first, again = upload(text + " " * 2**21).json(), upload().json()
    assert (again["added"], again["duplicate"], again["snapshot"]) == (0, first["added"], first["snapshot"])
    assert (block(api.db, "canary", hidden=4096), block(api.db, hidden=4096)) == (64, None)


def test_exports_are_the_same_from_the_server_as_from_the_database(api, tmp_path):
    for kind, name in (("aiter", f"/{GEMM_FILE}"), ("snapshot", ""), ("bundle", "")):
        for place, origin in (("here", ("--db", api.db)), ("there", ("--source", api.url))):
            eventually(lambda: api.get("/v1/channels").json()["channels"]["canary"] == live(api.db))
            run("export", "--format", kind, "-o", tmp_path / f"{place}-{kind}", "--channel", "canary", *origin)
        assert (tmp_path / f"here-{kind}{name}").read_text() == (tmp_path / f"there-{kind}{name}").read_text()
    with tarfile.open(fileobj=io.BytesIO(api.get("/v1/export/aiter?target=mi355x").content)) as archive:
        assert archive.extractfile(GEMM_FILE).read() == (tmp_path / "here-aiter" / GEMM_FILE).read_bytes()
    assert "Valid: aiter, aiter-untuned, bundle, sglang, snapshot, tunableop, vllm" in api.get("/v1/export/ater").text

    with mock_server(snapshot()) as other:
        other.misbehave = lambda request: request.reply(200, b'{"files": {"../x": ""}, "notes": []}')
        assert (
            "outside the folder"
            in run("export", "--format=aiter", "-o", tmp_path, "--source", other.url, status=1).stderr
        )


def live(db):
    with Store(db, channel="canary") as store:
        return store.live_digest()


def test_a_tuner_is_refused_before_it_measures_anything(api, monkeypatch):
    with pytest.raises(InputError, match="KERNELPICK_WRITE_TOKEN"):
        RemoteStore(api.url, "canary")
    monkeypatch.setenv("KERNELPICK_WRITE_TOKEN", "writes")
    with pytest.raises(InputError, match="only to the channel canary"):
        RemoteStore(api.url, "stable")


def test_an_uploaded_promotion_replaces_only_what_it_was_judged_against(api, tuner, monkeypatch):
    monkeypatch.setattr("kernelpick.store.remote._PART", 2)
    early, late = (promotion("mi355x", winner(1, 8, block=size), hidden=8192) for size in (64, 128))
    trials = [Trial(candidate("plain"), "plain-1", tokens, "ok", samples_us=(1.0,)) for tokens in range(1, 6)]
    with RemoteStore(api.url, "canary") as one, RemoteStore(api.url, "canary") as other:
        one.add_trials(campaign := begin(one), early.subject, trials)
        assert one.promote(campaign, early, {}, replacing=None)
        assert not other.promote(campaign := begin(other), late, {}, replacing=None)
        assert (other.promotion(late.subject), other.trials(late.subject)) == (early, trials)
        assert other.promote(campaign, late, {}, replacing=early)
        assert other.compose().digest == other.publish("a test").digest == live(api.db)
    assert block(api.db, "canary", hidden=8192) == 128


def test_a_run_through_the_server_has_a_heartbeat(api, tuner, monkeypatch):
    monkeypatch.setattr(heartbeats, "BEAT_S", 0.1)
    with RemoteStore(api.url, "canary") as store, Store(api.db) as database:
        begin(store)
        first = database.progress().heard_at
        eventually(lambda: database.progress().heard_at > first)


def test_what_could_not_be_uploaded_goes_with_the_next_run(db, tuner):
    trial = Trial(candidate("plain"), "plain-1", 1, "ok")
    with server(db) as url:
        store = RemoteStore(url, None, patience_s=0)
        campaign, known = begin(store), shipped().digest
    with store:
        store.add_trials(campaign, subject(), [trial])
        assert store.promote(campaign, promotion("mi355x", winner(1, 8)), {}, replacing=store.promotion(subject()))
        assert (store.trials(subject()), store.subjects("toy"), store.compose().digest) == ([trial], [subject()], known)
        with pytest.raises(KernelpickError, match=r"no answer.*results are kept in"):
            store.publish("a test")
    with server(db, "--port", url.rpartition(":")[2]), RemoteStore(url, None) as store:
        store.publish("the next run")
        assert (block(db), store.trials(subject())) == (128, [trial])
    with Store(db) as store:
        assert [each["status"] for each in store.campaigns()] == ["interrupted"]


def test_headers_that_trickle_in_hold_neither_a_resolver_nor_its_thread():
    def drip(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\nX-Slow: ")
        while not ended.is_set():
            request.wfile.write(b"a")
            time.sleep(0.05)

    ended = threading.Event()
    with mock_server(snapshot()) as slow:
        resolver = Resolver(slow.url, timeout_s=0.5, poll_s=None)
        slow.misbehave = drip
        try:
            with pytest.raises(KernelpickError, match=r"within 0\.5 s"):
                resolver.refresh()
            eventually(lambda: all(thread.name != "kernelpick-request" for thread in threading.enumerate()))
        finally:
            ended.set()
