"""What a child can be asked. Each job names the type of its result. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from kernelpick.core.snapshot.trial import Build, Trial
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Candidate, Values
from kernelpick.tuner.child.machine import Machine

R = TypeVar("R")


class Job(Generic[R]):
    pass


class MachineJob(Job[Machine]):
    pass


class GpuCountJob(Job[int]):
    pass


@dataclass(frozen=True)
class ShapeJob(Job[R]):
    """With `snapshot`, a document, the ops that this one dispatches to answer from that."""

    op: str
    shape: Values
    snapshot: str | None = field(default=None, kw_only=True, repr=False)


@dataclass(frozen=True)
class FirstCallJob(ShapeJob[None]):
    """Runs a candidate once, unchecked and untimed, so that it imports and compiles what it needs."""

    candidate: Candidate


@dataclass(frozen=True)
class ListJob(ShapeJob[list[Candidate]]):
    """A listed variant's candidates."""

    variant: str


@dataclass(frozen=True)
class TrialJob(ShapeJob[Trial]):
    """A check and a quick timing, cut short if the first samples are all over `hopeless_us`."""

    candidate: Candidate
    hopeless_us: float


@dataclass(frozen=True)
class FinalJob(ShapeJob[list[Trial]]):
    """Checks each candidate through replays on changed inputs, then times those that pass, interleaved."""

    candidates: Sequence[Candidate]
    rounds: int


class Floor(NamedTuple):
    """The bytes of the op's weights that a call reads, and the time of a plain read of as many."""

    nbytes: int = 0
    latency_us: float | None = None


class FloorJob(ShapeJob[Floor]):
    pass


class BytesJob(ShapeJob[int | None]):
    """The bytes of one call's tensors, without allocating any. None if the op cannot tell."""


class Compilable(NamedTuple):
    ops: Mapping[str, OpSpec]
    triton: str


class CompilableJob(Job[Compilable]):
    pass


@dataclass(frozen=True)
class CompileJob(Job[R]):
    op: str
    candidate: Candidate
    shapes: Sequence[Values]


class BuildJob(CompileJob[Build]):
    pass


class AssemblyJob(CompileJob[str]):
    pass
