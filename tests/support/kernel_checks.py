"""What every op's test file needs."""

import contextlib
import os
import warnings
from unittest import mock

import torch
import triton

from kernelpick.core.hardware.target import CPU, parse_target
from kernelpick.kernels.runtime import hardware
from kernelpick.tuner.child.check import Case, slack_of
from kernelpick.tuner.workflows import selftest

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
launched = {}


def target_for(device):
    if INTERPRETED:
        return parse_target("gfx950")
    return hardware.target_of(0 if device == "cuda" else -1)


def sample_candidates(op, shape, target, each):
    """On the CPU, all of them. The interpreter is slow, and gets one candidate of each Triton variant."""
    if INTERPRETED:
        found = {c.variant: c for c in selftest.sample_candidates(op.spec, shape, target, 1)}
        return [candidate for name, candidate in found.items() if op.spec.variants[name].compiles]
    return selftest.sample_candidates(op.spec, shape, target, 99 if target.backend == "cpu" else each)


@contextlib.contextmanager
def forced(op, choose):
    """Makes the op's function run the candidate that `choose` gives for its shape."""

    def dispatch(*arguments, **shape):
        candidate = choose(op.spec.shape(shape))
        op.runs[candidate.variant](candidate.config, *arguments)

    with mock.patch.dict(op.__dict__, dispatch=dispatch):
        yield


@contextlib.contextmanager
def _if_it_fits(op, candidate):
    """A sampled config may be too large for the device, and never launch. Not all of a variant's may."""
    key = f"{op.name}'s {candidate.variant}"
    try:
        yield
    except triton.OutOfResources as error:
        launched.setdefault(key, False)
        warnings.warn(f"{op.name}'s {candidate} was not checked: {error}", stacklevel=3)
    else:
        launched[key] = True


def assert_each_variant_launched():
    """Runs after every test."""
    unchecked = [key for key in list(launched) if not launched.pop(key)]
    assert not unchecked, f"no candidate of {', '.join(unchecked)} fits this device, so the test checked none"


def every_variant(op, device, call, each=1):
    """What `call` gives as it is served, and then with the defaults and a sample of each variant's candidates."""
    shapes = []
    with forced(op, lambda shape: shapes.append(shape) or op.spec.default(shape, CPU)):
        call()
    yield "as served", call()
    for candidate in sample_candidates(op, shapes[0], target_for(device), each):
        with forced(op, lambda shape, candidate=candidate: candidate), _if_it_fits(op, candidate):
            result = call()
            yield candidate, result


def assert_near(got, wanted, share, what=None):
    """Within a share of the largest magnitude, as the golden vectors are specified."""
    assert got.shape == wanted.shape, what
    assert (got.double() - wanted.double()).abs().max() <= share * wanted.abs().max(), what


def replayed(call):
    """`call` captured in a graph: its result, and the function that replays it."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return result, graph.replay


def assert_matches_reference(op, candidate, shape, device):
    """Twice, on different inputs: a kernel that leaves state behind is right only the first time."""
    with _if_it_fits(op, candidate):
        for seed in (0, 1):
            case = Case(op, shape, device, seed, edge_cases=seed == 1)
            slack = slack_of(op, candidate, shape)
            problem = case.check(lambda *a: op.runs[candidate.variant](candidate.config, *a), slack).problem
            assert problem is None, f"{candidate}: {problem}"


@contextlib.contextmanager
def compilations():
    """Collects each specialisation that Triton's JIT meets for the first time."""
    seen = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda **details: seen.append(details["repr"])
        yield seen
