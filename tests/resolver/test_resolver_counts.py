"""What a resolver counts and reports to its server, through outages, updates, forks and exit."""

import subprocess
import sys
import threading

import pytest
import torch

from kernelpick import kernels
from kernelpick.core import InputError, KernelpickError
from kernelpick.core.usage.counts import MAX_REPORTED
from kernelpick.kernels.ops import gemm
from kernelpick.kernels.runtime import dispatch
from kernelpick.resolver import Resolver, client
from tests.support.following import ASKED, FAULTS, NEW, OLD, block, gemm_snapshot, totals


def test_hits_misses_and_steps_are_counted_once_through_an_outage_and_an_update(mock):
    resolver = Resolver(mock.url, poll_s=None)
    for tokens in (1, 1, 5, 40, 40, 40):
        resolver.resolve("toy", **ASKED | {"tokens": tokens})
    mock.misbehave = FAULTS["error"]
    with pytest.raises(KernelpickError, match="cannot report usage"):
        resolver.flush()
    block(resolver)
    mock.snapshot, mock.misbehave = NEW, None
    resolver.refresh()
    for tokens in (5, 5, 60):
        resolver.report_step(tokens)
    resolver.close()
    resolver.flush()
    assert totals(mock) == {1: (3, 0), 5: (3, 0), 40: (0, 3), 60: (0, 1)}
    assert mock.counts[0]["shape"].keys() == {"tokens", "hidden", "dtype", "fused"}
    with pytest.raises(InputError, match="tokens must be a whole number"):
        resolver.report_step(1.5)


def test_counts_are_bounded_and_keep_the_busiest(mock, monkeypatch):
    monkeypatch.setattr(client, "MAX_CACHED", 1500)
    resolver = Resolver(mock.url, poll_s=None)
    for tokens in range(8000):
        resolver.resolve("toy", **ASKED | {"tokens": tokens})
        resolver.resolve("toy", **ASKED | {"tokens": 9999})
    assert sum(map(len, [*resolver._tally._retired, *resolver._tally._owned.values()])) <= 4500
    resolver.flush()
    assert len(mock.counts) == MAX_REPORTED
    assert mock.counts[0]["shape"]["tokens"] == 9999


def test_a_forked_child_polls_and_reports_only_its_own_counts(mock):
    script = f"""
import os, sys, time
from kernelpick.resolver import Resolver
resolver = Resolver({mock.url!r}, poll_s=0.3)
for _ in range(5):
    resolver.resolve("toy", **{ASKED})
with resolver._swapping, resolver._reporting:
    child = os.fork()
if child:
    print("forked", flush=True)
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
while resolver.digest != {NEW.digest!r}:
    time.sleep(0.01)
resolver.resolve("toy", **{ASKED})
resolver.close()
"""
    with subprocess.Popen([sys.executable, "-W", "ignore", "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        mock.snapshot = NEW
        assert process.wait(60) == 0
    assert totals(mock) == {1: (6, 0)}


@pytest.mark.parametrize(("reply_s", "patience_s", "sent"), [(0.5, 30, {1: (6, 0)}), (600, 0.1, {})])
def test_exit_waits_a_limited_time_for_a_report_under_way(mock, reply_s, patience_s, sent):
    script = f"""
from kernelpick.resolver import Resolver, client
client._LAST_REPORT_S = {patience_s}
resolver = Resolver({mock.url!r}, poll_s=0.01, timeout_s=600)
for _ in range(5):
    resolver.resolve("toy", **{ASKED})
input()
resolver.resolve("toy", **{ASKED})
"""
    under_way, over = threading.Event(), threading.Event()

    def fail_one_report_slowly(handler):
        if handler.command == "GET":
            return handler.reply(200, OLD.to_json().encode())
        mock.misbehave = None
        under_way.set()
        over.wait(reply_s)
        return handler.reply(500, b"")

    mock.misbehave = fail_one_report_slowly
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as process:
        try:
            assert under_way.wait(60)
            process.communicate(b"\n", timeout=60)
        finally:
            over.set()
            process.kill()
    assert (process.returncode, totals(mock)) == (0, sent)


def test_rejected_counts_cost_one_warning(mock, caplog):
    resolver = Resolver(mock.url, poll_s=None)
    mock.misbehave = lambda handler: handler.reply(202, b'{"rejected": 1, "reasons": ["unknown op toy"]}')
    for _ in range(2):
        block(resolver)
        resolver.flush()
    assert ["unknown op toy" in message for message in caplog.messages] == [True]


def test_steps_that_do_not_fit_in_one_report_wait_for_the_next(mock):
    resolver = Resolver(mock.url, poll_s=None)
    for hidden in range(1, 101):
        resolver.resolve("toy", **ASKED | {"hidden": 256 * hidden})
    resolver.flush()
    for tokens in range(2, 52):
        resolver.report_step(tokens)
    for _ in range(3):
        resolver.flush()
    assert {tokens: sum(counts) for tokens, counts in totals(mock).items()} == dict.fromkeys(range(1, 52), 100)


def test_failed_calls_leave_no_counter_and_calls_outlast_an_update(mock, monkeypatch):
    mock.snapshot, update = (gemm_snapshot("cpu", "torch", {"upcast": True, "chunk": chunk}) for chunk in (64, 256))
    kernels.use_resolver(resolver := Resolver(mock.url, poll_s=None))
    x, weight = torch.ones(3, 528).bfloat16(), torch.ones(272, 528).bfloat16()
    kernels.gemm(x, weight)
    monkeypatch.setitem(gemm.OP.runs, "torch", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kernels.gemm(x[:2], weight)
    assert len(resolver._tally._owned["dispatch"]) == 1
    mock.snapshot = update
    resolver.refresh()
    assert kernels.adopt_update()
    assert [call.shape["tokens"] for call in dispatch.current().calls.values()] == [3]


def test_a_plugin_holds_one_snapshot_and_reports_only_what_it_counts(mock):
    mock.snapshot, held = (gemm_snapshot("cpu", "torch", {"upcast": True, "chunk": chunk}) for chunk in (64, 256))
    kernels.use_resolver(resolver := Resolver(mock.url, pin=held, poll_s=None))
    resolver.refresh()
    assert not kernels.adopt_update()
    shape = {"tokens": 3, "n": 272, "k": 528}
    assert dispatch.choice_for(gemm.OP, -1, shape).config["chunk"] == 256
    for _ in range(2):
        dispatch.count_miss(gemm.OP, -1, shape | {"tokens": 7})
    sent = []
    resolver._tally.report(resolver._is_hit, sent.extend)
    assert [(usage.shape["tokens"], usage.hits, usage.misses) for usage in sent] == [(7, 0, 2)]
