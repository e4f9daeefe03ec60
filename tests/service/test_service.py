import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.resolver import Resolver
from kernelpick.service.api.schemas import MAX_BATCH
from kernelpick.service.middleware.limits import MAX_BODY_BYTES
from tests.support.harness import run, server
from tests.support.toy import promotion, record, winner

QUERY = "/v1/resolve/toy?target=mi355x&tokens=1&hidden=1024"
LOOKUP = {"op": "toy", "target": "mi355x", "shape": {"tokens": 1, "hidden": 1024}}


@contextlib.contextmanager
def client_of(db):
    with server(db) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    db = str(tmp_path_factory.mktemp("service") / "k.db")
    earlier = record(db, promotion("h100", winner(1, 8)))
    live = record(db, promotion("mi355x", winner(1, 8)))
    with client_of(db) as client:
        client.earlier, client.live = earlier, live
        yield client


def refusal(response, status):
    assert response.status_code == status, response.text
    return response.json()["detail"]


def test_the_server_and_the_resolver_agree(api):
    resolver = Resolver(str(api.base_url))
    lookups, expected = [], []
    for target, tokens, toolchain in [
        ("mi355x", 1, ""),
        ("gfx950", 4, "triton=3.9.0"),
        ("h200", 8, ""),
        ("cpu", 0, ""),
    ]:
        asked, shape = {"target": target, "toolchain": toolchain}, {"tokens": tokens, "hidden": 1024, "fused": False}
        expected.append(resolver.resolve("toy", **asked, **shape).to_dict())
        lookups.append({"op": "toy", "shape": shape} | asked)
        assert api.get("/v1/resolve/toy", params=asked | shape).json() == expected[-1]
    assert api.post("/v1/resolve", json={"lookups": lookups}).json() == {"choices": expected}
    assert [choice["match"] for choice in expected] == ["exact", "range", "near", "default"]
    assert [choice["stale"] for choice in expected] == [False, True, False, False]


@pytest.mark.parametrize(
    ("old", "new", "status", "message"),
    [
        ("toy", "toys", 404, "unknown op 'toys'. Did you mean 'toy'? Valid: "),
        ("mi355x", "mi999", 422, "unknown target 'mi999'. Valid: "),
        ("target=mi355x", "", 422, "no target was given"),
        ("target=mi355x", "target=cpu&target=h100", 422, "target is given twice"),
        ("tokens=1", "tokens=-1", 422, "tokens must be a whole number from 0"),
        ("tokens=1", "tokens=1.5", 422, "got '1.5'"),
        ("tokens=1", "tokens=1&tokens=2", 422, "'tokens' is given twice"),
        ("tokens=1", "", 422, "needs the field tokens"),
        ("hidden", "hiden", 422, "Did you mean 'hidden'"),
        ("1024", "1024&fused=maybe", 422, "true or false, got 'maybe'"),
        ("1024", "1024&toolchain=new", 422, "bad toolchain 'new'"),
    ],
)
def test_a_bad_lookup_names_its_cause(api, old, new, status, message):
    assert message in refusal(api.get(QUERY.replace(old, new)), status)


@pytest.mark.parametrize(
    ("bad", "status", "message"),
    [
        (LOOKUP | {"op": "toys"}, 404, "lookups[1]: unknown op 'toys'"),
        (LOOKUP | {"shape": {"tokens": "1"}}, 422, "lookups[1]: tokens must be a whole number"),
        (LOOKUP | {"target": 950}, 422, "lookups[1].target: Input should be a valid string, got 950"),
        ({"op": "toy", "target": "cpu", "shap": {}}, 422, "unknown key 'shap'. Did you mean 'shape'?"),
        ({"op": "toy", "target": "cpu"}, 422, "lookups[1].shape is missing"),
    ],
)
def test_one_bad_lookup_refuses_a_batch(api, bad, status, message):
    assert message in refusal(api.post("/v1/resolve", json={"lookups": [LOOKUP, bad]}), status)


def test_a_bad_body(api):
    as_json = {"Content-Type": "application/json"}
    assert "not JSON" in refusal(api.post("/v1/resolve", content='{"lookups": [', headers=as_json), 422)
    for body in ({"json": [LOOKUP]}, {"data": {"lookups": "[]"}}, {}):
        assert "Content-Type: application/json" in refusal(api.post("/v1/resolve", **body), 422)


def test_batch_limits(api):
    for count in (0, MAX_BATCH):
        assert len(api.post("/v1/resolve", json={"lookups": [LOOKUP] * count}).json()["choices"]) == count
    assert "at most 1000" in refusal(api.post("/v1/resolve", json={"lookups": [LOOKUP] * (MAX_BATCH + 1)}), 422)
    for content in (b" " * (MAX_BODY_BYTES + 1), iter([b" " * MAX_BODY_BYTES, b" "])):
        assert "1 MiB limit" in refusal(api.post("/v1/resolve", content=content), 413)


def test_the_etag_spares_a_download(api):
    whole = api.get("/v1/snapshot")
    assert whole.headers["ETag"] == f'"{Snapshot.from_json(whole.content, "it").digest}"' == f'"{api.live}"'
    for tag, status in [(f'"{api.live}"', 304), (f'"old", W/"{api.live}"', 304), (f'"{api.earlier}"', 200)]:
        response = api.get("/v1/snapshot", headers={"If-None-Match": tag})
        assert (response.status_code, bool(response.content)) == (status, status == 200)


def test_a_snapshot_for_one_target(api):
    part = Snapshot.from_json(api.get("/v1/snapshot?target=mi350x").content, "it")
    assert part.digest == api.live and {p.subject.target.arch for p in part.promotions} == {"gfx950"}
    assert "unknown target" in refusal(api.get("/v1/snapshot?target=mi999"), 422)


def test_snapshots_by_digest(api):
    for digest in (api.live, api.earlier):
        assert Snapshot.from_json(api.get(f"/v1/snapshots/{digest}").content, "it").digest == digest
    for digest in ("0" * 64, "latest"):
        assert api.live in refusal(api.get(f"/v1/snapshots/{digest}"), 404)


def test_status_routes(api):
    ops = {op["name"]: op for op in api.get("/v1/ops").json()["ops"]}
    assert ops.keys() == {"toy", *shipped().ops}
    assert [field["name"] for field in ops["toy"]["fields"]] == ["tokens", "hidden", "dtype", "fused"]
    assert [(c["id"], c["name"]) for c in api.get("/v1/campaigns").json()["campaigns"]] == [(2, "toys"), (1, "toys")]
    assert api.get("/healthz").json() == api.get("/readyz").json() == {"status": "ok", "snapshot": api.live}
    assert api.get("/docs").status_code == 200
    assert {"/v1/resolve/{op}", "/v1/resolve", "/v1/snapshot"} <= api.get("/openapi.json").json()["paths"].keys()


def wait_for(client, status, digest):
    for _ in range(600):
        if client.get("/readyz").json() == {"status": status, "snapshot": digest}:
            return
        time.sleep(0.05)
    pytest.fail(f"the server never became {status} on {digest}")


def test_the_server_follows_its_database_through_a_publish_damage_and_replacement(db, tmp_path):
    with client_of(db) as client:
        wait_for(client, "ok", shipped().digest)
        assert client.get(QUERY).status_code == 404
        digest = record(db, promotion("mi355x", winner(1, 8)))
        wait_for(client, "ok", digest)

        Path(db).write_bytes(b"damaged " * 100)
        wait_for(client, "degraded", digest)
        assert client.get(QUERY).json()["config"] == {"block": 128}
        for route in ("/v1/campaigns", f"/v1/snapshots/{'0' * 64}"):
            assert "not a database" in refusal(client.get(route), 503)

        digest = record(tmp_path / "backup.db", promotion("mi355x", winner(1, 8, block=256)))
        (tmp_path / "backup.db").replace(db)
        wait_for(client, "ok", digest)
        assert client.get(QUERY).json()["config"] == {"block": 256}


def test_a_port_in_use_changes_nothing(db):
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
        message = run("serve", "--port", port, "--db", db, status=2).stderr
    assert f"port {port}" in message and "--port" in message
    assert not Path(db).exists()


def test_the_server_imports_no_kernel(db):
    script = f"import sys; from kernelpick.service import create_app, server; create_app({db!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "triton", "numpy", "optuna", "kernelpick.kernels"} & set(modules)
