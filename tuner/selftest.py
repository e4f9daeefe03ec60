"""Every op's variants against its reference, on this device. Nothing is recorded."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from kernelpick.core.spec import OpSpec
from kernelpick.core.target import Target
from kernelpick.core.values import Candidate, Values
from kernelpick.tuner.builder import Builder, core_count
from kernelpick.tuner.plan import FamilyPlan
from kernelpick.tuner.process import SetupError
from kernelpick.tuner.space import FamilySpace
from kernelpick.tuner.tuning import start_runner

_TIMEOUT_S = 120.0
# `too_large` is a config that the tuner would drop unlaunched, which says nothing against its variant.
PASSING = ("ok", "too_large", "skipped")


def sample_candidates(spec: OpSpec, shape: Values, target: Target, each: int) -> list[Candidate]:
    """The shape's defaults, and a seeded sample of each variant's search space."""
    family = Values({name: value for name, value in shape.items() if name != "tokens"})
    space = FamilySpace(FamilyPlan(spec, family, sorted(spec.variants), {}), target, 0)
    rows = space.at(shape["tokens"]).rows
    found = list(spec.legal_defaults(shape, target))
    for variant in sorted(spec.variants):
        own = [row for row in rows if row[0] == variant]
        found += map(space.candidate, random.Random(str(shape)).sample(own, min(len(own), each)))
    return list(dict.fromkeys(found))


def selftest(
    modules: Sequence[str], devices: str | None, each: int, progress: Callable[[int, int], None]
) -> dict[str, Any]:
    with contextlib.closing(start_runner(modules, devices, _TIMEOUT_S)) as runner:
        machine = runner.machine
        with contextlib.closing(
            Builder(modules, machine.target, machine.lds_bytes, _TIMEOUT_S, core_count())
        ) as builder:
            jobs = [
                (spec, shape, candidate, builder.submit(spec, candidate, [shape]))
                for _, spec in sorted(machine.ops.items())
                for shape in map(spec.shape, spec.examples)
                for candidate in sample_candidates(spec, shape, machine.target, each)
            ]
            checks: list[dict[str, Any]] = []
            for spec, shape, candidate, future in jobs:
                build = future.result()
                outcome: dict[str, Any] = {"status": build.status, "detail": build.detail}
                if build.status == "ok":
                    try:
                        (trial,) = runner.heat(spec.name, [candidate], shape, 0, math.inf)
                        outcome = {"status": trial.status, "detail": trial.detail, "errors": trial.errors}
                    except SetupError as error:
                        outcome = {"status": "error", "detail": f"its inputs or reference could not be made: {error}"}
                checks.append(
                    {"op": spec.name, "variant": candidate.variant, "config": candidate.config, "shape": shape}
                    | outcome
                )
                progress(len(checks), len(jobs))
    tried = {(check["op"], check["variant"]) for check in checks}
    for name, spec in sorted(machine.ops.items()):
        why = f"supports none of the op's examples on {machine.target}" if spec.examples else "the op lists no examples"
        untried = (variant for variant in sorted(spec.variants) if (name, variant) not in tried)
        checks += ({"op": name, "variant": variant, "status": "skipped", "detail": why} for variant in untried)
    return {
        "passed": all(check["status"] in PASSING for check in checks),
        "target": machine.target.name,
        "toolchain": machine.toolchain,
        "timing": machine.timing,
        "checks": checks,
    }
