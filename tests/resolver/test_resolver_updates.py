"""A resolver that follows a server: polling, the disk cache, pins, staging and threads."""

import gc
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelpick import kernels
from kernelpick.core import InputError
from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.kernels.ops import gemm
from kernelpick.kernels.runtime import dispatch
from kernelpick.resolver import PinError, Resolver
from tests.support.following import ASKED, FAULTS, NEW, OLD, block, gemm_snapshot, totals
from tests.support.harness import server
from tests.support.kernel_checks import compilations, replayed
from tests.support.mock_server import eventually
from tests.support.toy import record


def test_polling_uses_the_etag_and_takes_an_update(mock):
    with Resolver(mock.url, poll_s=0.02, token="t0ken", report_token="rep0rt") as resolver:
        assert block(resolver) == 128
        eventually(lambda: ("GET", 304, "Bearer t0ken") in mock.requests and mock.counts)
        mock.snapshot = NEW
        eventually(lambda: block(resolver) == 256)
    assert {token for method, _, token in mock.requests if method == "POST"} == {"Bearer rep0rt"}
    assert sum(request[:2] == ("GET", 200) for request in mock.requests) == 2


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_server_leaves_the_last_good_snapshot_and_one_warning(mock, fault, caplog):
    Resolver(mock.url, poll_s=None).close()
    mock.misbehave, start = FAULTS[fault], time.monotonic()
    with Resolver(mock.url, timeout_s=0.5, poll_s=0.01) as resolver:
        assert time.monotonic() - start < 4  # The trickle lasts longer.
        assert block(resolver) == 128
        if fault != "trickles":
            eventually(lambda: len(mock.requests) > 6)
        assert (resolver.digest, len(caplog.messages)) == (OLD.digest, 1)
        assert "last good snapshot" in caplog.text
        mock.snapshot, mock.misbehave = NEW, None
        eventually(lambda: block(resolver) == 256)


def test_a_truncated_cache_gives_way_and_is_mended(mock, tmp_path):
    options = {"poll_s": None, "cache_dir": tmp_path / "cache"}
    Resolver(mock.url, **options)
    (file,) = (tmp_path / "cache").glob("*/*")
    file.write_bytes(file.read_bytes()[:200])
    mock.misbehave = FAULTS["error"]
    assert Resolver(mock.url, **options).digest == shipped().digest
    mock.misbehave = None
    assert Resolver(mock.url, **options).digest == Snapshot.from_file(file).digest == OLD.digest


def test_a_cache_that_cannot_be_made_costs_one_warning(mock, tmp_path, caplog):
    (tmp_path / "file").touch()
    resolver = Resolver(mock.url, poll_s=None, cache_dir=tmp_path / "file" / "cache")
    mock.snapshot = NEW
    resolver.refresh()
    assert block(resolver) == 256
    assert ["cannot cache" in message for message in caplog.messages] == [True]


def test_a_full_disk_leaves_the_earlier_cache_whole(mock, tmp_path):
    Resolver(mock.url, poll_s=None, cache_dir=tmp_path / "cache")
    mock.snapshot = NEW
    script = f"from kernelpick.resolver import Resolver as R; print(R({mock.url!r}, cache_dir='cache').digest)"

    def no_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    done = subprocess.run(
        [sys.executable, "-Bc", script], cwd=tmp_path, preexec_fn=no_room, capture_output=True, text=True
    )
    assert (done.stdout.strip(), "cannot cache" in done.stderr) == (NEW.digest, True)
    assert [Snapshot.from_file(file).digest for file in (tmp_path / "cache").glob("*/*")] == [OLD.digest]


def test_ranks_pinned_to_a_digest_agree_whatever_is_published(db, monkeypatch):
    pin = record(db, *OLD.promotions)
    live = record(db, *NEW.promotions)
    script = (
        "import sys; from kernelpick.resolver import Resolver; r = Resolver(sys.argv[1]); r.refresh();"
        f"print(r.digest, r.resolve('toy', **{ASKED}).config)"
    )
    with server(db) as url:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-c", script, url], stdout=subprocess.PIPE, env=os.environ | {"KERNELPICK_PIN": pin}
            )
            for _ in range(4)
        ]
        assert {rank.communicate()[0].decode() for rank in ranks} == {f"{pin} {{'block': 128}}\n"}
        with pytest.raises(PinError, match="status 404"):
            Resolver(url, pin="0" * 64)
        with Resolver(url, hold_updates=True) as follower:
            assert (follower.digest, follower.adopt(pin), block(follower)) == (live, True, 128)
    offline = Resolver(url, pin=pin, poll_s=None)
    assert block(offline) == 128
    with pytest.raises(InputError, match="is pinned to"):
        offline.adopt(live)


def test_a_pin_that_cannot_be_met_is_never_another_snapshot(mock, tmp_path):
    (tmp_path / "old.json").write_text(OLD.to_json())
    for source in (mock.url, tmp_path / "old.json", None):
        with pytest.raises(PinError, match=NEW.digest[:12]):
            Resolver(source, pin=NEW.digest)
    assert Resolver(tmp_path / "old.json", pin=OLD.digest).digest == OLD.digest
    with pytest.raises(InputError, match="64 hex digits"):
        Resolver(mock.url, pin="../live")


def test_a_held_update_waits_for_adoption_and_a_rollback_withdraws_it(mock):
    resolver = Resolver(mock.url, poll_s=None, hold_updates=True)
    for served, staged in ((NEW, NEW.digest), (OLD, None), (NEW, NEW.digest)):
        mock.snapshot = served
        resolver.refresh()
        assert (resolver.staged, block(resolver)) == (staged, 128)
    assert (resolver.adopt(), block(resolver), resolver.staged, resolver.adopt()) == (True, 256, None, False)


def test_a_strict_resolver_refuses_a_stale_winner(mock):
    asked = ASKED | {"toolchain": "triton=3.9.0"}
    lenient, strict = (Resolver(mock.url, poll_s=None, strict=strict) for strict in (False, True))
    assert lenient.resolve("toy", **asked).stale
    refused = strict.resolve("toy", **asked)
    assert (refused.match, refused.stale) == ("default", False)
    assert "measured with triton 3.6.0, not 3.9.0" in refused.reason
    assert strict.resolve("toy", **ASKED, toolchain="triton=3.6.0").match == "exact"


def test_threads_never_see_an_old_answer_after_a_swap(mock):
    resolver, done = Resolver(mock.url, poll_s=None), threading.Event()

    def ask(offset):
        turn = 0
        while not done.is_set():
            choice = resolver.resolve("toy", **ASKED | {"tokens": 1 + (offset + (turn := turn + 1)) % 8})
            assert choice.config["block"] == {OLD.digest: 128, NEW.digest: 256}[choice.snapshot]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(ask, offset) for offset in range(3)]
        try:
            for served in (NEW, OLD) * 100:
                resolver._receive(served)
                assert {resolver.resolve("toy", **ASKED | {"tokens": t}).snapshot for t in range(1, 9)} == {
                    served.digest
                }
        finally:
            done.set()
            sys.setswitchinterval(interval)
    for asker in askers:
        asker.result()


def test_a_dropped_resolver_leaves_no_thread(mock):
    before = set(threading.enumerate())
    resolver = Resolver(mock.url, poll_s=0.01)
    (thread,) = (t for t in set(threading.enumerate()) - before if t.name == "kernelpick-resolver")
    del resolver
    eventually(lambda: gc.collect() is None or not thread.is_alive())


def test_the_ops_keep_their_snapshot_until_the_engine_adopts_and_their_calls_count(mock, monkeypatch):
    ran = []
    monkeypatch.setitem(gemm.OP.runs, "torch", lambda config, *arguments: ran.append(config["chunk"]))
    mock.snapshot, update = (gemm_snapshot("cpu", "torch", {"upcast": True, "chunk": chunk}) for chunk in (64, 256))
    kernels.use_resolver(resolver := Resolver(mock.url, poll_s=None))
    x, weight = torch.ones(3, 528).bfloat16(), torch.ones(272, 528).bfloat16()
    kernels.gemm(x, weight)
    assert (kernels.staged_update(), kernels.adopt_update()) == (None, False)
    mock.snapshot = update
    resolver.refresh()
    kernels.gemm(x, weight)
    kernels.gemm(x[:2], weight)
    assert kernels.staged_update() == kernels.prepare_update() == update.digest
    assert kernels.adopt_update()
    kernels.gemm(x, weight)
    assert ran == [64, 64, 64, 256]
    kernels.report_step(99)
    resolver.flush()
    assert totals(mock) == {3: (3, 0), 2: (1, 0), 99: (0, 1)}


@pytest.mark.gpu
def test_an_update_compiles_ahead_and_leaves_captured_graphs_alone(mock):
    mock.snapshot = gemm_snapshot("cuda", "matrix_unit", {}, {})
    update = gemm_snapshot("cuda", "matrix_unit", {"block_n": 32, "split_k": 2}, {"block_n": 64})
    kernels.use_resolver(resolver := Resolver(mock.url, poll_s=None))
    new = kernels.Inputs("cuda")
    wide, weight = new.normal((20, 529), torch.bfloat16), new.normal((272, 528), torch.bfloat16, std=0.04)
    x, askew = wide[:, :528].contiguous(), wide[:3, 1:]
    kernels.gemm(askew, weight)
    out, replay = replayed(lambda: kernels.gemm(x[:3], weight))
    mock.snapshot = update
    resolver.refresh()
    with compilations() as ahead:
        kernels.prepare_update()
    with compilations() as live:
        assert kernels.adopt_update()
        results = [(rows, kernels.gemm(rows, weight)) for rows in (x[:3], askew, x[:9], x)]
    assert (len(ahead) >= 4, live) == (True, [])
    replay()
    for rows, result in [*results, (x[:3], out)]:
        torch.testing.assert_close(result.float(), rows.float() @ weight.float().T, rtol=2**-7, atol=2**-7)


def test_a_running_resolver_mends_its_cache_and_retries_a_failed_write(mock, tmp_path):
    (blocker := tmp_path / "cache").touch()
    resolver = Resolver(mock.url, poll_s=None, cache_dir=blocker)
    blocker.unlink()
    resolver.refresh()
    (file,) = blocker.glob("*/*")
    file.write_bytes(b"{")
    resolver.refresh()
    resolver.refresh()
    assert Snapshot.from_file(file).digest == OLD.digest
    assert [status for _, status, _ in mock.requests] == [200, 304, 200, 304]


def test_a_pin_met_from_the_last_good_snapshot_outlasts_it(mock):
    follower = Resolver(mock.url, poll_s=None)
    Resolver(mock.url, poll_s=None, pin=OLD.digest)
    mock.snapshot = NEW
    follower.refresh()
    mock.misbehave = FAULTS["error"]
    assert Resolver(mock.url, poll_s=None, pin=OLD.digest).digest == OLD.digest


def test_a_password_in_the_url_is_never_logged_and_gives_way_to_a_token(mock, caplog):
    caplog.set_level("INFO")
    resolver = Resolver(mock.url.replace("//", "//u:secret@"), poll_s=None, report_token="reports")
    block(resolver)
    resolver.flush()
    assert [header.split()[0] for _, _, header in mock.requests] == ["Basic", "Bearer"]
    assert caplog.messages == []
    with pytest.raises(InputError, match="neither a snapshot file") as error:
        Resolver("u:secret@127.0.0.1:8470")
    assert "secret" not in str(error.value)


def test_a_fork_during_a_load_leaves_the_child_its_collector():
    script = """
import gc, os, sys
from kernelpick.core.snapshot.document import collector_paused
with collector_paused():
    if not os.fork():
        os._exit(not gc.isenabled())
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]) or not gc.isenabled())
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_dispatch_answers_from_a_given_snapshot_whatever_the_settings(monkeypatch):
    monkeypatch.setenv("KERNELPICK_SOURCE", "missing.json")
    monkeypatch.setenv("KERNELPICK_PIN", "0" * 64)
    dispatch.use_snapshot(held := gemm_snapshot("cpu", "torch", {"upcast": True, "chunk": 256}))
    assert dispatch.choice_for(gemm.OP, -1, {"tokens": 3, "n": 272, "k": 528}).snapshot == held.digest
