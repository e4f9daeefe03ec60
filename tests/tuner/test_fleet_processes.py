"""Several real measuring children: killed, interrupted, and taking turns on one GPU."""

import contextlib
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest

from kernelpick.tuner.child.jobs import Job, MachineJob
from kernelpick.tuner.executors import device
from kernelpick.tuner.executors.process import Child, WorkerLost, never
from kernelpick.tuner.executors.workers import together
from tests.cli.test_tune import MANY, is_running, wait_for
from tests.support.harness import KERNELPICK, PLANTED, run_json, stored_trials, write_campaign
from tests.support.simulated import Device, tiled_op


@contextlib.contextmanager
def tuning(arguments, log):
    log.write_text("")
    with subprocess.Popen(
        [*KERNELPICK, *map(str, arguments)],
        env=os.environ | {"PLANTED_LOG": str(log)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()
    wait_for(lambda: not any(is_running(line.split()[0]) for line in calls(log)))


def calls(log):
    """A line for each child and candidate."""
    return set(log.read_text().splitlines())


@pytest.mark.thorough
def test_two_devices_killed_at_random_moments_then_interrupted_lose_nothing(db, tmp_path):
    families = [{**MANY, "shape": {"hidden": hidden}} for hidden in (64, 128)]
    arguments = ["tune", write_campaign(tmp_path, *families), "--db", db, "--module", PLANTED, "--devices", "cpu,cpu"]
    log, moments, saved = tmp_path / "calls", random.Random(7), []
    for stop in (signal.SIGKILL, signal.SIGKILL, signal.SIGINT):
        with tuning(arguments, log) as process:
            count = moments.randint(6, 12)
            wait_for(lambda n=count: len(calls(log)) >= n or process.poll() is not None)
            time.sleep(moments.uniform(0, 0.05))
            process.send_signal(stop)  # To the tuner alone: its children must notice.
            said = process.communicate(timeout=20)[1]
        assert process.returncode == (1 if stop == signal.SIGINT else -stop), said
        assert "Traceback" not in said
        before, saved = saved, stored_trials(db, "planted")
        assert all(trial in saved for trial in before)
        # Each device may have had one trial under way, and one being committed.
        assert len(saved) - len(before) >= len(calls(log)) - 4

    log.write_text("")
    report = run_json(*arguments, PLANTED_LOG=str(log))
    assert len({line.split()[0] for line in calls(log)}) == 2
    assert sum(family["trials"] for family in report["families"]) == 62 - len(saved)
    assert [family["failures"] for family in report["families"]] == [{}, {}]
    counts = Counter(trial.candidate for trial in stored_trials(db, "planted") if trial.stage != "final")
    assert (len(counts), set(counts.values())) == (31, {2})


def test_two_workers_on_one_gpu_take_turns(tmp_path, monkeypatch):
    inside, most = [], []

    def call(child, job, *arguments, **options):
        if isinstance(job, MachineJob):
            return replace(Device(tiled_op()).machine, device_id="the-same")
        inside.append(child)
        time.sleep(0.002)
        most.append(len(inside))
        return inside.remove(child)

    monkeypatch.setattr(device.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(device.Child, "start", lambda *arguments: None)
    monkeypatch.setattr(device.Child, "call", call)

    def measure():
        with contextlib.closing(device.LocalDevice((), True, None, never)) as gpu:
            for _ in range(20):
                gpu.measure(Job(), 60, float("inf"), never)

    together([measure, measure], threading.Event())
    assert most == [1] * 40


def test_a_child_that_cannot_be_killed_is_named_and_nothing_runs_beside_it(monkeypatch, caplog):
    child = Child("sizer", ([],))
    child.start()
    stuck = child._process
    with monkeypatch.context() as unkillable:
        unkillable.setattr("kernelpick.tuner.executors.process.KILL_TIMEOUT_S", 0.01)
        unkillable.setattr(os, "killpg", lambda *_: None)
        unkillable.setattr(stuck, "kill", lambda: os.kill(stuck.pid, signal.SIGSTOP))
        child.stop()
    try:
        assert f"process {stuck.pid} cannot be killed, and may still hold its GPU" in caplog.text
        with pytest.raises(WorkerLost, match="cannot be killed"):
            child.start()
    finally:
        stuck.kill()
        stuck.join()
    child.start()
    child.stop()
