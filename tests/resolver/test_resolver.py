import contextlib
import dataclasses
import http.server
import json
import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.resolver import InputError, Resolver, UnknownOpError, client
from tests.support.harness import server
from tests.support.toy import promotion, record, snapshot, winner, without_variant

TUNED = snapshot(promotion("mi355x", winner(1, 8)))
ASKED = {"target": "mi355x", "tokens": 1, "hidden": 1024}


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "tuned.json"
    path.write_text(TUNED.to_json())
    return path


@contextlib.contextmanager
def silent_port(listening=False):
    """A loopback port that is ours. It refuses connections or, when listening, never answers them."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listening:
            held.listen()
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_a_file_is_read_once(file):
    resolver = Resolver(file)
    file.unlink()
    choice = resolver.resolve("toy", **ASKED)
    assert (choice.match, choice.config, choice.latency_us) == ("exact", {"block": 128}, 5.0)
    assert choice.snapshot == resolver.digest == TUNED.digest
    assert any("tokens <= 64" in note for note in resolver.explain("toy", **ASKED | {"tokens": 99}))


def test_the_source_is_the_argument_then_the_environment_then_the_package(file, monkeypatch):
    assert Resolver().digest == shipped().digest
    assert Resolver().resolve("router_projection", target="gfx950", tokens=1, hidden=7168, experts=896).variant
    monkeypatch.setenv("HOME", str(file.parent))
    monkeypatch.setenv("KERNELPICK_SOURCE", "~/tuned.json")
    assert Resolver().digest == TUNED.digest
    monkeypatch.setenv("KERNELPICK_SOURCE", str(file.with_name("absent.json")))
    assert Resolver(file).digest == TUNED.digest
    with pytest.raises(InputError, match=r"absent\.json: No such file"):
        Resolver()


def test_a_local_server_is_reached_despite_a_proxy_and_is_not_needed_afterwards(db, monkeypatch):
    digest = record(db, *TUNED.promotions)
    with server(db) as url, silent_port() as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        monkeypatch.setenv("no_proxy", "")
        resolver = Resolver(f"{url}/")
    assert resolver.digest == digest
    assert resolver.resolve("toy", **ASKED).match == "exact"


@pytest.mark.parametrize("listening", [False, True], ids=["dead", "stalled"])
def test_without_its_server_an_engine_starts_on_the_shipped_winners(listening, caplog):
    with silent_port(listening) as address:
        assert Resolver(f"http://me:secret@{address}", timeout_s=0.1).digest == shipped().digest
    [warning] = caplog.messages
    assert address in warning and "shipped winners" in warning and "secret" not in warning


@pytest.mark.parametrize(("status", "cause"), [(200, "not a snapshot"), (503, "status 503")])
def test_so_it_does_when_something_else_answers(status, cause, caplog):
    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"<html>")

    with http.server.HTTPServer(("127.0.0.1", 0), Page) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        assert Resolver(f"http://127.0.0.1:{other.server_port}").digest == shipped().digest
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("http://", "bad server URL"),
        ("http://127.0.0.1:port", "bad server URL"),
        ("localhost:8470", "begins with http://"),
        ("sqlite:///tuned.db", "begins with http://"),
        (8470, "got 8470"),
    ],
)
def test_a_source_that_could_never_work_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        Resolver(source)


@pytest.mark.parametrize("timeout_s", [0, -1, None, float("inf")])
def test_a_bad_timeout_is_refused(timeout_s):
    with silent_port() as address, pytest.raises(InputError, match="timeout_s must be"):
        Resolver(f"http://{address}", timeout_s=timeout_s)


def test_a_choice_cannot_be_altered_but_can_be_passed_on(file):
    choice = Resolver(file).resolve("toy", **ASKED)
    for alter in (lambda c: c.__setitem__("block", 1), lambda c: c.update(block=1), lambda c: c.pop("block")):
        with pytest.raises(TypeError, match="copy it"):
            alter(choice.config)
    with pytest.raises(dataclasses.FrozenInstanceError):
        choice.variant = "plain"
    choice.to_dict()["config"].clear()
    assert json.dumps(choice.config) == '{"block": 128}'
    assert pickle.loads(pickle.dumps(choice)) == choice


def test_the_cache_never_answers_another_question(file):
    resolver = Resolver(file)
    choice = resolver.resolve("toy", **ASKED)
    assert resolver.resolve("toy", **ASKED) is choice
    assert resolver.resolve("toy", **ASKED | {"tokens": np.int64(1)}) == choice
    assert resolver.resolve("toy", **ASKED, toolchain="triton=3.9.0").stale
    assert resolver.resolve("toy", **ASKED, toolchain={"triton": "3.9.0"}).stale
    for bad in ({"tokens": True}, {"tokens": 1.0}, {"tokens": None}, {"hidden": [1024]}, {"target": "mi3"}):
        with pytest.raises(InputError, match=next(iter(bad))):
            resolver.resolve("toy", **ASKED | bad)
    with pytest.raises(InputError, match="Did you mean 'hidden'"):
        resolver.resolve("toy", target="mi355x", tokens=1, hiden=1024)
    with pytest.raises(UnknownOpError, match="Valid: toy"):
        resolver.resolve("gemm", **ASKED)


def test_the_cache_holds_no_tensor(file):
    resolver, hidden = Resolver(file), torch.tensor(1024)
    assert resolver.resolve("toy", **ASKED | {"hidden": hidden}).match == "exact"
    assert resolver.resolve("toy", **ASKED | {"hidden": hidden.mul_(2)}).match == "default"
    held = weakref.ref(hidden)
    del hidden
    assert held() is None


def test_the_cache_is_bounded(file, monkeypatch):
    monkeypatch.setattr(client, "MAX_CACHED", 16)
    resolver = Resolver(file)
    for tokens in range(100):
        resolver.resolve("toy", **ASKED | {"tokens": tokens})
        assert 0 < len(resolver._cache) <= 16


def test_winners_that_outlived_their_kernel_are_reported_once_at_load(file, caplog):
    Resolver(file)
    assert not caplog.messages
    file.write_text(Snapshot([without_variant("rows")], TUNED.promotions).to_json())
    assert Resolver(file).resolve("toy", **ASKED).match == "default"
    [warning] = caplog.messages
    assert "rows(block=128) on mi355x names a variant that has gone" in warning


def test_other_processes_answer_alike_and_import_nothing_heavy(file):
    script = (
        "import json, sys; from kernelpick.resolver import Resolver;"
        f"print(json.dumps([Resolver({str(file)!r}).resolve('toy', **{ASKED}).to_dict(), list(sys.modules)]))"
    )
    for seed in "12":
        printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        choice, modules = json.loads(printed)
        assert choice == Resolver(file).resolve("toy", **ASKED).to_dict()
        assert not {"torch", "triton", "numpy", "sqlalchemy", "pydantic", "fastapi", "httpx"} & set(modules)
