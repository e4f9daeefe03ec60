"""Winners of a recorded launch, which can be timed only at the sizes that were recorded."""

import contextlib
import threading
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kernelpick.cli.tune_report import print_report
from kernelpick.core.values import Candidate, Values
from kernelpick.store import Store
from kernelpick.tuner import Workload
from kernelpick.tuner.executors.builder import Builder
from tests.support.pages import dashboard, words
from tests.support.simulated import Device, recorded_op


def large_tiles_win(config, shape):
    return {None: 100, 16: 120, 64: 50 if shape["tokens"] > 20 else 150}[config.get("tile")]


def ranges(db, device, sizes):
    device.tune(db, sizes)
    assert {tokens for _, tokens in (*device.trials, *device.finals)} <= set(sizes)
    with Store(db) as store:
        (promotion,) = (p for p in store.live_snapshot().promotions if p.subject.op == "tiled")
    return [(w.low, w.high) for w in promotion.winners if w.candidate.variant != "stock"]


@pytest.mark.parametrize(("at_128_us", "spans"), [(50, [(32, 2048)]), (92, [(32, 128), (1024, 2048)])])
def test_a_range_spans_gaps_that_were_won_at_both_ends_and_a_wide_one_only_by_far(db, at_128_us, spans):
    def latency_us(config, shape):
        return at_128_us if (config.get("tile"), shape["tokens"]) == (64, 128) else large_tiles_win(config, shape)

    assert ranges(db, Device(recorded_op("against_stock"), latency_us), [16, 32, 128, 1024, 2048]) == spans


def test_other_tiles_span_a_gap_only_after_an_odd_size(db):
    op = recorded_op("against_stock.tiles")
    assert ranges(db, Device(op, large_tiles_win), [32, 128]) == [(32, 32), (128, 128)]
    assert ranges(db, Device(op, large_tiles_win), [32, 128, 999]) == [(32, 999)]


def test_another_recordings_times_are_not_reused(db):
    counts = []
    for recording in ("first", "first", "second"):
        (device := Device(recorded_op("against_stock", recording), large_tiles_win)).tune(db, [32])
        counts.append(len(device.trials))
    assert counts == [3, 0, 3]


def test_stakes_start_from_the_greatest_size_and_do_not_wait_for_the_compiling_children(db):
    device = Device(recorded_op("against_stock"), lambda config, shape: shape["tokens"])
    submit = device.submit
    device.submit = lambda spec, candidate, shapes: submit(spec, candidate, shapes) if candidate.config else Future()
    device.tune(db, [8, 64, 512], Workload(op="tiled", tokens=[4], shape={"width": 32}), budget=5)
    assert [tokens for _, tokens in device.trials[:4]] == [512, 4, 64, 8]


def test_a_refused_build_is_still_tried_at_each_size_and_no_report_calls_it_a_failure(db, capsys):
    def refusing(build):
        return replace(build, status="refused") if build.candidate.config else build

    device = Device(recorded_op("against_stock"), large_tiles_win, builds=refusing)
    trial = device.trial
    device.trial = lambda job, end: refusing(trial(job, end)) if job.shape["tokens"] == 32 else trial(job, end)
    report = device.tune(db, [32, 128])
    assert [size.config for size in report.families[0].sizes] == [{}, {"tile": 64}]
    print_report(report)
    assert "not run, refused: 2" in capsys.readouterr().out
    with dashboard(db) as get:
        assert "0 candidates fail" in words(get("campaign?id=1")) and " 0 triton=" in words(get("campaigns"))


def test_the_first_build_of_a_recorded_launch_starts_every_compiling_child():
    jobs, all_busy = [], threading.Barrier(3)

    def compile_(user, job, timeout_s, cancelled):
        jobs.append(type(job).__name__)
        return all_busy.wait(10) if len(jobs) <= 3 else None

    with contextlib.closing(Builder(SimpleNamespace(users=set(), compile=compile_), 3, 10)) as builder:
        for _ in range(2):
            builder.submit(recorded_op("against_stock"), Candidate("stock", Values()), []).result()
    assert sorted(jobs) == ["BuildJob"] * 2 + ["CompilableJob"] * 2
