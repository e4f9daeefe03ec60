"""A model's campaign on a simulated clock, with the costs of an H100: does every family finish, and in time?"""

import heapq
import time
from dataclasses import replace

import pytest

from kernelpick.core.spec.op import Default, VariantSpec
from kernelpick.store import Store
from kernelpick.tuner import Campaign, Workload
from kernelpick.tuner.child.jobs import FinalJob, FirstCallJob, TrialJob
from kernelpick.tuner.executors.runner import Runner
from kernelpick.tuner.executors.workers import Fleet, Worker
from kernelpick.tuner.workflows.tuning import run_campaign
from tests.support.simulated import Device, staircase, tiled_op

SIZES = [1, 16, 256, 8192]


class Clocked(Device):
    """The builder, and the device behind a real `Runner`. Work moves the clock on, and takes no time."""

    workers = 14

    def __init__(self):
        part = tiled_op(a=list(range(10)), b=list(range(10)))
        engine = {"engine": VariantSpec("engine", "v1", {})}
        common = {"defaults": [Default("engine", {})], "incumbent": "engine"}
        linear = replace(part, name="linear", variants=part.variants | engine, **common)
        ours = {"ours": VariantSpec("ours", "v1", {})}
        layer = replace(part, name="layer", variants=ours | engine, parts=["tiled"], **common)
        super().__init__(linear)
        self.machine = replace(self.machine, ops={spec.name: spec for spec in (part, linear, layer)})
        self.spec = replace(linear, variants=linear.variants | ours)
        self.now, self.imports, self.waited = 0.0, 0, []
        self._cores, self._ready, self._held = [0.0] * self.workers, {}, (None, set())

    def submit(self, spec, candidate, shapes):
        if spec.variants[candidate.variant].compiles:
            self._ready[spec.name, shapes[0]["width"], candidate] = done = max(self.now, heapq.heappop(self._cores)) + 2
            heapq.heappush(self._cores, done)
        return super().submit(spec, candidate, shapes)

    def cancel(self):
        self._cores = [self.now] * self.workers

    def measure(self, job, timeout_s, deadline, cancelled):
        family = job.op, job.shape["width"]
        sizes = self._held[1] if self._held[0] == family else set()
        self.now += (0.5 if job.op == "layer" else 0.1) * (job.shape["tokens"] not in sizes)
        self._held = family, sizes | {job.shape["tokens"]}
        if isinstance(job, FirstCallJob):
            self.now += (job.candidate.variant == "engine") * (1.0 * (job.op == "layer") if self.imports else 30)
            self.imports += job.candidate.variant == "engine"
        elif isinstance(job, TrialJob):
            self.now = max(self.now, self._ready.get((*family, job.candidate), 0)) + 0.012
            return self.trial(job, deadline)
        elif isinstance(job, FinalJob):
            self.now += 0.1 + len(job.candidates) * (0.01 + 0.0015 * job.rounds)
            return self.final(job, deadline)
        return None

    def _timed(self, candidate, shape, clock):
        self.latency_us = lambda config, shape: (
            (1.3 if candidate.variant == "engine" else 1) * staircase(config or {"tile": 128}, shape)
        )
        return super()._timed(candidate, shape, clock)


@pytest.mark.parametrize(
    "linear",
    [0, pytest.param(4, marks=pytest.mark.thorough)],
    ids=["the layer imports the engine", "a linear one does"],
)
def test_eight_families_all_finish_within_150_seconds_and_the_first_calls(db, monkeypatch, linear):
    device = Clocked()
    monkeypatch.setattr(time, "monotonic", lambda: device.now)
    ops = ["layer", *["linear"] * linear, *["tiled"] * (7 - linear)]
    workloads = [Workload(op=op, shape={"width": 4 + place}, tokens=SIZES) for place, op in enumerate(ops)]
    fleet = Fleet([Worker("device", Runner(device, 60), device)])
    with Store(db) as store:
        report = run_campaign(
            Campaign(workloads=workloads, budget=150, sampler="grid", patience=1000, warm_start=False), fleet, store
        )
    for family in report.families:
        assert all(size.variant for size in family.sizes)
        assert [t for span in family.ranges for t in range(span["low"], span["high"] + 1)] == list(range(1, 8193))
        assert family.op == "layer" or family.trials > 20 * len(SIZES)
    assert 120 < device.now < 160
