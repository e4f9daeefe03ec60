"""What every op's test file needs."""

import contextlib
import random

import triton

from kernelpick.core.values import Values
from kernelpick.kernels import hardware
from kernelpick.tuner.plan import FamilyPlan
from kernelpick.tuner.space import FamilySpace
from kernelpick.tuner.worker.check import Case


def target_for(device):
    return hardware.target_of(0 if device == "cuda" else -1)


def sample_candidates(op, shape, target, each):
    """The defaults, and a seeded sample of each variant's search space."""
    family = Values({name: value for name, value in shape.items() if name != "tokens"})
    space = FamilySpace(FamilyPlan(op.spec, family, list(op.runs), {}), target, 0)
    rows = space.at(shape["tokens"]).rows
    found = list(op.spec.legal_defaults(shape, target))
    for variant in op.runs:
        own = [row for row in rows if row[0] == variant]
        found += map(
            space.candidate, random.Random(0).sample(own, min(len(own), each if target.backend != "cpu" else 99))
        )
    return list(dict.fromkeys(found))


def assert_matches_reference(op, candidate, shape, device):
    """Twice, on different inputs: a kernel that leaves state behind is right only the first time."""
    for seed in (0, 1):
        try:
            verdict = Case(op, shape, device, seed).check(lambda *a: op.runs[candidate.variant](candidate.config, *a))
        except triton.OutOfResources:
            return  # The tuner records these; they never launch.
        assert verdict.problem is None, f"{candidate}: {verdict.problem}"


@contextlib.contextmanager
def compilations():
    """Collects each specialisation that Triton's JIT meets for the first time."""
    seen = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda **details: seen.append(details["repr"])
        yield seen
