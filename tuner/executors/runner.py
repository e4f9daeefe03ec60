"""The device, as the tuner sees it: candidates go in, trials come out, whatever happens to the child."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from kernelpick.core.snapshot.trial import Trial
from kernelpick.core.spec.fields import family_of
from kernelpick.core.spec.needs import FLYDSL
from kernelpick.core.values import Candidate, Values
from kernelpick.tuner.child.jobs import FinalJob, FirstCallJob, Job, ListJob, R, ShapeJob, TrialJob
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.executors.process import (
    START_TIMEOUT_S,
    Cancelled,
    ChildLost,
    Halted,
    OutOfTime,
    SetupError,
    never,
)

# Loaded kernels are never unloaded, so the child is replaced after this many different candidates.
CANDIDATES_PER_CHILD = 1000
_KEPT_LONGER = 10  # One that has made first calls, which the next would have to repeat.
_log = logging.getLogger("kernelpick")


class Device(Protocol):
    """A measuring child, on this machine or another. `restart_s` is what replacing it costs."""

    machine: Machine
    restart_s: float

    def measure(self, job: Job[R], timeout_s: float, deadline: float, cancelled: Cancelled) -> R:
        """As `Child.call`, with the GPU to itself."""

    def renew(self) -> None:
        """Has the next measurement start in a new child."""


class Runner:
    """Once `halted` is true, every call raises `Halted`, the one under way included.

    An incumbent imports its engine and compiles when it first meets a size, as does a variant that dispatches to
    parts; a listed variant does when it first meets a family. Such first calls get a long timeout, and add up in
    `first_calls_s`. Deadlines are on a clock that stands still for them: `time.monotonic() - first_calls_s`.
    """

    def __init__(self, device: Device, timeout_s: float, halted: Cancelled = never) -> None:
        self.machine, self.restart_s = device.machine, device.restart_s
        self.first_calls_s = 0.0
        self._device, self._timeout_s, self._halted = device, timeout_s, halted
        # In the present child: the candidates that ran, and how long each first call took.
        self._seen: set[Candidate] = set()
        self._first_calls: dict[object, float] = {}

    def trial(self, job: TrialJob, deadline: float) -> Trial:
        try:
            return self._measure(job, [job.candidate], deadline)
        except ChildLost as lost:
            return self._blame(job, lost)

    def final(self, job: FinalJob, deadline: float) -> list[Trial]:
        """A trial for each candidate. When one takes the child down, the others start again without it."""
        failed: list[Trial] = []
        while rest := [c for c in job.candidates if all(trial.candidate != c for trial in failed)]:
            try:
                return [*self._measure(replace(job, candidates=rest), rest, deadline), *failed]
            except ChildLost as lost:
                failed.append(self._blame(job, lost))
        return failed

    def ask(self, job: ShapeJob[R], deadline: float) -> R | None:
        """For a figure that only informs, so that a failure is not an error."""
        try:
            return self._measure(job, [], deadline)
        except (ChildLost, SetupError, OutOfTime) as error:
            _log.info("no answer to %s: %r", job, error)
            return None

    def listed(self, op: str, variant: str, shape: Values) -> list[Candidate]:
        """Raises `SetupError` if the engine gives no list."""
        if self.machine.ops[op].objection(Candidate(variant, Values()), shape, self.machine.target):
            return []
        try:
            return self._first_call(ListJob(op, shape, variant), (op, shape, variant))
        except ChildLost as lost:
            raise SetupError(lost.detail) from None

    def prepare(self, job: FirstCallJob) -> None:
        """Makes a first call, unless the present child has made it."""
        is_listed = self.machine.ops[job.op].variants[job.candidate.variant].listed
        key = (job.op, family_of(job.shape), job.candidate.variant) if is_listed else job
        if key not in self._first_calls:
            self._first_call(job, key)

    def _first_call(self, job: ShapeJob[R], key: object) -> R:
        began = time.monotonic()
        result = self._call(job, max(self._timeout_s, START_TIMEOUT_S), math.inf)
        self._first_calls[key] = time.monotonic() - began
        self.first_calls_s += self._first_calls[key]
        return result

    def _blame(self, job: ShapeJob[Any], lost: ChildLost) -> Trial:
        if lost.note is None:
            raise SetupError(lost.detail) from None
        machine = self.machine
        source = machine.ops[job.op].variants[lost.note.variant].source
        blank = Trial(lost.note, source, job.shape["tokens"], lost.status, lost.detail)
        return replace(blank, timing=machine.timing, cache_policy=machine.cache_policy)

    def _measure(self, job: ShapeJob[R], candidates: Sequence[Candidate], deadline: float) -> R:
        if len(self._seen) >= CANDIDATES_PER_CHILD * (_KEPT_LONGER if self._first_calls else 1):
            self._seen, self._first_calls = set(), {}
            self._device.renew()
        new = [candidate for candidate in candidates if candidate not in self._seen]
        self._seen.update(new)
        spec = self.machine.ops[job.op]
        for candidate in (c for c in candidates if spec.parts or c.variant in (spec.incumbent, *spec.listed)):
            self.prepare(FirstCallJob(job.op, job.shape, candidate, snapshot=job.snapshot))
        # A job is cut off by killing the child. That waits until it has overrun by as much as would then be lost.
        deadline += self.first_calls_s + sum(self._first_calls.values())
        # FlyDSL compiles each candidate at its first call. That is spared the timeout, but spends the budget.
        for candidate in (c for c in new if spec.variants[c.variant].needs == FLYDSL):
            first = FirstCallJob(job.op, job.shape, candidate, snapshot=job.snapshot)
            self._call(first, max(self._timeout_s, START_TIMEOUT_S), deadline)
        return self._call(job, self._timeout_s, deadline)

    def _call(self, job: Job[R], timeout_s: float, deadline: float) -> R:
        try:
            return self._device.measure(job, timeout_s, deadline, self._halted)
        except (ChildLost, SetupError, OutOfTime) as error:
            self._seen, self._first_calls = set(), {}
            if isinstance(error, OutOfTime) and self._halted():
                raise Halted from None
            raise
