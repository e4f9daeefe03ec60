"""Every op's variants against its reference, on each chosen device. Nothing is recorded."""

from __future__ import annotations

import functools
import math
import random
import threading
from collections.abc import Callable, Sequence
from typing import Any

from kernelpick.core.hardware.target import Target
from kernelpick.core.spec.fields import family_of
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Candidate, Values
from kernelpick.tuner.campaign.plan import FamilyPlan
from kernelpick.tuner.child.jobs import FinalJob
from kernelpick.tuner.executors.opening import open_fleet
from kernelpick.tuner.executors.process import SetupError
from kernelpick.tuner.executors.workers import Worker
from kernelpick.tuner.family.peers import advised
from kernelpick.tuner.search.space import FamilySpace

_TIMEOUT_S = 120.0
_REMEDY = "run selftest again with --timeout 1800"
# `too_large` is a config that the tuner would drop unlaunched, which says nothing against its variant.
PASSING = ("ok", "too_large", "skipped")


def sample_candidates(spec: OpSpec, shape: Values, target: Target, each: int) -> list[Candidate]:
    """The shape's defaults, and a seeded sample of each variant's search space, without those that lack a module."""
    space = FamilySpace(FamilyPlan(spec, family_of(shape), sorted(spec.variants), {}), target, 0)
    rows = space.at(shape["tokens"]).rows
    found = list(spec.legal_defaults(shape, target))
    for variant in sorted(spec.variants):
        own = [row for row in rows if row[0] == variant]
        found += map(space.candidate, random.Random(str(shape)).sample(own, min(len(own), each)))
    absent = spec.missing()
    return [candidate for candidate in dict.fromkeys(found) if candidate.variant not in absent]


def selftest(
    modules: Sequence[str],
    devices: str | None,
    each: int,
    progress: Callable[[int, int], None],
    timeout_s: float = _TIMEOUT_S,
) -> dict[str, Any]:
    """Each device runs every check, since one faulty GPU among several is among the things to find."""
    with open_fleet(modules, devices, None, timeout_s) as fleet:
        jobs = [_jobs(worker, each) for worker in fleet.workers]
        showing, done = threading.Lock(), 0

        def tick() -> None:
            nonlocal done
            with showing:
                done += 1
                progress(done, sum(map(len, jobs)))

        found = fleet.together(
            [functools.partial(_check, w, own, tick) for w, own in zip(fleet.workers, jobs, strict=True)]
        )
        machines = fleet.machines
    checks = [check for own in found for check in own]
    return {
        "passed": all(check["status"] in PASSING for check in checks),
        "target": ", ".join(machine.target.name for machine in machines),
        "toolchain": {part: version for machine in machines for part, version in machine.toolchain.items()},
        "timing": ", ".join(dict.fromkeys(machine.timing for machine in machines)),
        "checks": checks,
    }


def _jobs(worker: Worker, each: int) -> list[tuple[OpSpec, Values, Candidate]]:
    machine = worker.runner.machine
    return [
        (spec, shape, candidate)
        for _, spec in sorted(machine.ops.items())
        for shape in map(spec.shape, spec.examples)
        for candidate in sample_candidates(spec, shape, machine.target, each)
    ]


def _check(
    worker: Worker, jobs: Sequence[tuple[OpSpec, Values, Candidate]], tick: Callable[[], None]
) -> list[dict[str, Any]]:
    machine = worker.runner.machine
    builds = [worker.builder.submit(spec, candidate, [shape]) for spec, shape, candidate in jobs]
    checks: list[dict[str, Any]] = []
    for (spec, shape, candidate), future in zip(jobs, builds, strict=True):
        build = future.result()
        outcome: dict[str, Any] = {"status": build.status, "detail": build.detail}
        if build.status == "ok":
            try:
                (trial,) = worker.runner.final(FinalJob(spec.name, shape, [candidate], 0), math.inf)
                trial = advised(trial, spec, _REMEDY)
                outcome = {"status": trial.status, "detail": trial.detail, "errors": trial.errors}
            except SetupError as error:
                outcome = {"status": "error", "detail": f"its inputs or reference could not be made: {error}"}
        checks.append(
            {"op": spec.name, "variant": candidate.variant, "config": candidate.config, "shape": shape} | outcome
        )
        tick()
    tried = {(check["op"], check["variant"]) for check in checks}
    for name, spec in sorted(machine.ops.items()):
        why = f"supports none of the op's examples on {machine.target}" if spec.examples else "the op lists no examples"
        absent = spec.missing(machine.target.facts)
        for variant in (variant for variant in sorted(spec.variants) if (name, variant) not in tried):
            detail = f"needs {absent[variant]}, which is not installed" if variant in absent else why
            checks.append({"op": name, "variant": variant, "status": "skipped", "detail": detail})
    return [check | {"device": worker.name} for check in checks]
