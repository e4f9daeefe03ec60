"""What every op's test file needs."""

import contextlib

import triton

from kernelpick.kernels import hardware
from kernelpick.tuner import selftest
from kernelpick.tuner.worker.check import Case


def target_for(device):
    return hardware.target_of(0 if device == "cuda" else -1)


def sample_candidates(op, shape, target, each):
    """On the CPU, all of them."""
    return selftest.sample_candidates(op.spec, shape, target, 99 if target.backend == "cpu" else each)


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
