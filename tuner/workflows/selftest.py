"""Every op's variants against its reference, on each chosen device. Nothing is recorded."""

from __future__ import annotations

import functools
import math
import random
import threading
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from kernelpick.core.errors import InputError, unknown
from kernelpick.core.hardware.target import Target
from kernelpick.core.spec.fields import family_of
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Candidate, Values
from kernelpick.tuner.campaign.plan import FamilyPlan
from kernelpick.tuner.child.jobs import FinalJob
from kernelpick.tuner.executors.opening import open_fleet
from kernelpick.tuner.executors.process import SetupError
from kernelpick.tuner.executors.workers import Fleet, Worker
from kernelpick.tuner.family.peers import advised
from kernelpick.tuner.search.space import FamilySpace

_TIMEOUT_S = 120.0
_REMEDY = "run selftest again with --timeout 1800"
# The tuner would drop such a config unlaunched, which says nothing against its variant.
PASSING = ("ok", "too_large", "refused", "skipped")
_MOST_REFUSALS = 20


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
    only: str = "",
    then: Callable[[Fleet], dict[str, Any]] = lambda fleet: {},
) -> dict[str, Any]:
    """Each device runs every check, since one faulty GPU among several is among the things to find.

    `only` is how the ops' names start. `then` may use the devices for more, and add to the report.
    """
    with open_fleet(modules, devices, None, timeout_s) as fleet:
        ops = {name: spec for machine in fleet.machines for name, spec in machine.ops.items()}
        if not any(fnmatchcase(name, f"{only}*") for name in ops):
            raise InputError(f"--only: {unknown('op', only, ops)}")
        jobs = [_jobs(worker, each, only) for worker in fleet.workers]
        showing, done = threading.Lock(), 0

        def tick() -> None:
            nonlocal done
            with showing:
                done += 1
                progress(done, sum(map(len, jobs)))

        found = fleet.together(
            [functools.partial(_check, w, own, each, only, tick) for w, own in zip(fleet.workers, jobs, strict=True)]
        )
        machines, more = fleet.machines, then(fleet)
    checks = [check for own in found for check in own]
    return {
        "passed": all(check["status"] in PASSING for check in checks),
        "target": ", ".join(machine.target.name for machine in machines),
        "toolchain": {part: version for machine in machines for part, version in machine.toolchain.items()},
        "timing": ", ".join(dict.fromkeys(machine.timing for machine in machines)),
        "checks": checks,
        **more,
    }


def _ops(worker: Worker, only: str) -> list[OpSpec]:
    return [spec for name, spec in sorted(worker.runner.machine.ops.items()) if fnmatchcase(name, f"{only}*")]


def _jobs(worker: Worker, each: int, only: str) -> list[tuple[OpSpec, Values, Candidate]]:
    """A listed variant's candidate has no config yet."""
    target, jobs = worker.runner.machine.target, list[tuple[OpSpec, Values, Candidate]]()
    for spec in _ops(worker, only):
        for shape in map(spec.shape, spec.examples):
            if spec.listed:
                plain = (Candidate(name, Values()) for name in filter(None, (*spec.listed, spec.incumbent)))
                jobs += ((spec, shape, c) for c in plain if not spec.objection(c, shape, target))
            else:
                jobs += ((spec, shape, candidate) for candidate in sample_candidates(spec, shape, target, each))
    return jobs


def _outcome(worker: Worker, spec: OpSpec, shape: Values, candidate: Candidate) -> dict[str, Any]:
    try:
        (trial,) = worker.runner.final(FinalJob(spec.name, shape, [candidate], 0), math.inf)
    except SetupError as error:
        outcome: dict[str, Any] = {"status": "error", "detail": f"its inputs or reference could not be made: {error}"}
    else:
        trial = advised(trial, spec, _REMEDY)
        outcome = {"status": trial.status, "detail": trial.detail, "errors": trial.errors}
    return {"config": candidate.config, **outcome}


def _listed_outcomes(worker: Worker, spec: OpSpec, shape: Values, variant: str, each: int) -> list[dict[str, Any]]:
    """Of a seeded sample. One that its library refuses is passed over, unless all are."""
    try:
        listed = worker.runner.listed(spec.name, variant, shape)
    except SetupError as error:
        return [{"status": "error", "detail": f"its candidates could not be listed: {error}"}]
    outcomes, refused = list[dict[str, Any]](), list[dict[str, Any]]()
    for candidate in random.Random(str(shape)).sample(listed, min(len(listed), each + _MOST_REFUSALS)):
        outcome = _outcome(worker, spec, shape, candidate)
        (refused if outcome["status"] == "refused" else outcomes).append(outcome)
        if len(outcomes) == each or outcome["detail"].startswith("ImportError"):  # A failed build would be repeated.
            break
    return outcomes or refused[:1]


def _check(
    worker: Worker, jobs: Sequence[tuple[OpSpec, Values, Candidate]], each: int, only: str, tick: Callable[[], None]
) -> list[dict[str, Any]]:
    machine = worker.runner.machine
    builds = [worker.builder.submit(spec, candidate, [shape]) for spec, shape, candidate in jobs]
    checks: list[dict[str, Any]] = []
    for (spec, shape, candidate), future in zip(jobs, builds, strict=True):
        if (build := future.result()).status != "ok":
            outcomes = [{"status": build.status, "detail": build.detail}]
        elif candidate.variant in spec.listed:
            outcomes = _listed_outcomes(worker, spec, shape, candidate.variant, each)
        else:
            outcomes = [_outcome(worker, spec, shape, candidate)]
        named = {"op": spec.name, "variant": candidate.variant, "config": candidate.config, "shape": shape}
        checks += (named | outcome for outcome in outcomes)
        tick()
    tried = {(check["op"], check["variant"]) for check in checks}
    for spec in _ops(worker, only):
        why = f"supports none of the op's examples on {machine.target}" if spec.examples else "the op lists no examples"
        absent = spec.missing(machine.target.facts)
        # Beside listed variants, ours are another op's, and are checked there.
        own = [name for name in sorted(spec.variants) if not spec.listed or name in (*spec.listed, spec.incumbent)]
        for variant in (variant for variant in own if (spec.name, variant) not in tried):
            detail = f"needs {absent[variant]}, which is not installed" if variant in absent else why
            checks.append({"op": spec.name, "variant": variant, "status": "skipped", "detail": detail})
    return [check | {"device": worker.name} for check in checks]
