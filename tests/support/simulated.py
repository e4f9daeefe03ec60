"""A device whose times are a formula, for testing the search and the judging without waiting for a real one."""

import math
import random
from concurrent.futures import Future
from dataclasses import replace

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.trial import Build, Trial
from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.needs import is_installed
from kernelpick.core.spec.op import Default, OpSpec, Param, VariantSpec
from kernelpick.core.values import Values
from kernelpick.store import Store
from kernelpick.tuner import Campaign, Workload
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.executors.workers import Fleet, Worker
from kernelpick.tuner.workflows.tuning import run_campaign


def tiled_op(source="v1", **space):
    params = {name: Param(values) for name, values in ({"tile": [16, 32, 64, 128]} | space).items()}
    variant = VariantSpec("tiled", source, params, compiles=True)
    return OpSpec("tiled", "", [Field("width", default=64)], {"tiled": variant}, [Default("tiled", {})])


def against_an_engine(needs="json", source="v1", **changes):
    spec, engine = (
        tiled_op(tile=[16, 32]),
        VariantSpec("engine", source, {}, needs=needs, installed=is_installed(needs)),
    )
    variants = {**spec.variants, "engine": engine}
    return replace(spec, variants=variants, defaults=[Default("engine", {})], incumbent="engine", **changes)


def recorded_op(variant, recording="first"):
    variants = {
        "stock": VariantSpec("stock", "v1", {}, compiles=True),
        variant: VariantSpec(variant, "v1", {"tile": Param([16, 64])}, compiles=True),
    }
    launch = {"recording": recording}
    return replace(tiled_op(), variants=variants, defaults=[Default("stock", {})], incumbent="stock", launch=launch)


def staircase(config, shape):
    """Each row of tiles costs a launch and its work. Any other parameter is best at 5."""
    off = sum(abs(value - 5) for name, value in config.items() if name != "tile")
    return (
        math.ceil(shape["tokens"] / config["tile"]) * (10 + config["tile"] / 8) * (1 + 0.04 * off) * shape["width"] / 64
    )


class Device:
    """Both the runner and the builder. `latency_us` gives None for a wrong result."""

    workers = 2
    restart_s = first_calls_s = 0.0

    def __init__(
        self, spec, latency_us=staircase, target="mi355x", noise=0.0, drift=0.0, seed=0, builds=None, triton="3.6.0"
    ):
        self.machine = Machine(parse_target(target), Values(triton=triton), {spec.name: spec}, "graph", "simulated")
        self.spec, self.latency_us, self.noise, self.drift = spec, latency_us, noise, drift
        self.builds = builds or (lambda build: build)
        self.random = random.Random(seed)
        self.compiled, self.trials, self.finals = [], [], []

    def submit(self, spec, candidate, shapes):
        self.compiled.append(candidate)
        future = Future()
        future.set_result(self.builds(Build(candidate, spec.variants[candidate.variant].source, "ok")))
        return future

    def cancel(self):
        pass

    def set_busy(self, busy):
        pass

    def ask(self, job, deadline):
        return None

    def trial(self, job, deadline):
        self.trials.append((job.candidate, job.shape["tokens"]))
        return self._timed(job.candidate, job.shape, [1 + self.drift * self.random.random()] * 5)

    def final(self, job, deadline):
        self.finals.append((tuple(job.candidates), job.shape["tokens"]))
        clock = [1 + self.drift * turn / job.rounds for turn in range(job.rounds)]
        return [self._timed(candidate, job.shape, clock) for candidate in job.candidates]

    def _timed(self, candidate, shape, clock):
        trial = Trial(
            candidate, self.spec.variants[candidate.variant].source, shape["tokens"], "ok", timing=self.machine.timing
        )
        true_us = self.latency_us(candidate.config, shape)
        if true_us is None:
            return replace(trial, status="incorrect", detail="wrong")
        return replace(trial, samples_us=tuple(true_us * speed * self.random.gauss(1, self.noise) for speed in clock))

    def tune(self, db, tokens, *more, shape=None, options=None, **settings):
        campaign = Campaign(workloads=[Workload(op="tiled", tokens=tokens, shape=shape or {}), *more], **settings)
        with Store(db) as store:
            return run_campaign(campaign, fleet_of(self), store, **(options or {}))


def fleet_of(*devices):
    return Fleet([Worker(f"device {index}", device, device) for index, device in enumerate(devices)])
