"""The correctness gate: fresh inputs, poisoned outputs, and the op's reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelpick.core.values import Candidate
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.op import Op, Shape
from kernelpick.kernels.authoring.tensors import bits, stored
from kernelpick.kernels.authoring.tolerance import Tolerance

Arguments = dict[str, Any]


@dataclass(frozen=True)
class CheckResult:
    problem: str | None
    errors: dict[str, float]


def copy_of(value: Any) -> Any:
    """A copy with the same strides, where `clone` would make a view with gaps dense."""
    if not isinstance(value, torch.Tensor):
        return value
    copy = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    bits(stored(copy)).copy_(bits(stored(value)))
    return copy


def bytes_of(values: Iterable[Any]) -> int:
    return sum(stored(value).nbytes for value in values if isinstance(value, torch.Tensor))


def slack_of(op: Op, candidate: Candidate, shape: Shape) -> float:
    """A `run` whose rounding grows with its config or size says by what factor, in `slack`."""
    run = op.runs[candidate.variant]
    return float(run.slack(candidate.config, shape)) if hasattr(run, "slack") else 1.0


class Case:
    """One set of inputs and what they should give. Candidates only ever see copies, so nothing needs undoing."""

    def __init__(self, op: Op, shape: Shape, device: str, seed: int, edge_cases: bool = False) -> None:
        self.seed = seed
        self._pristine = op.inputs(shape, Inputs(device, seed, edge_cases))
        wanted = op.reference(**self.arguments())
        # A reference gives None for scratch memory, which may hold anything afterwards.
        self._written, self._wanted = set(wanted), {name: value for name, value in wanted.items() if value is not None}
        tolerance = op.tolerance(shape)
        given = dict.fromkeys(self._wanted, tolerance) if isinstance(tolerance, Tolerance) else tolerance
        self._tolerances = {name: given[name].suited_to(self._pristine[name].dtype) for name in self._wanted}
        self.nbytes = bytes_of([*self._pristine.values(), *self._wanted.values()])

    def arguments(self) -> Arguments:
        return {name: copy_of(value) for name, value in self._pristine.items()}

    def load_into(self, arguments: Arguments) -> None:
        """Overwrites another call's tensors, as an engine does between replays of a graph."""
        for name, value in self._pristine.items():
            if isinstance(value, torch.Tensor):
                bits(stored(arguments[name])).copy_(bits(stored(value)))

    def check(self, run: Callable[..., None], slack: float = 1) -> CheckResult:
        arguments = self.arguments()
        run(*arguments.values())
        return self.judge(arguments, slack)

    def judge(self, arguments: Arguments, slack: float = 1) -> CheckResult:
        bounds = self._tolerances
        if slack != 1:
            bounds = {name: replace(own, worst=slack * own.worst, rms=slack * own.rms) for name, own in bounds.items()}
        comparisons = {name: bounds[name].compare(arguments[name], wanted) for name, wanted in self._wanted.items()}
        problems = [f"{name} {comparison.problem}" for name, comparison in comparisons.items() if comparison.problem]
        for name, value in self._pristine.items():
            if name not in self._written and isinstance(value, torch.Tensor) and not _same_bits(arguments[name], value):
                problems.append(f"{name} is an input, and was changed")
        # Of the output that comes nearest to its tolerance.
        name = max(comparisons, key=lambda name: comparisons[name].worst / (bounds[name].worst or 1))
        found, allowed = comparisons[name], bounds[name]
        errors = {
            "worst": found.worst,
            "rms": found.rms,
            "worst_tolerance": allowed.worst,
            "rms_tolerance": allowed.rms,
        }
        return CheckResult("; ".join(problems) or None, {name: e for name, e in errors.items() if math.isfinite(e)})


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if all(t.is_contiguous() and not t.storage_offset() for t in (a, b)) and a.nbytes and a.nbytes % 8 == 0:
        # Eight bytes at a time is several times faster.
        return torch.equal(a.view(-1).view(torch.int64), b.view(-1).view(torch.int64))
    return torch.equal(bits(a), bits(b))
