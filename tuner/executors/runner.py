"""The device, as the tuner sees it: candidates go in, trials come out, whatever happens to the child."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, Protocol

from kernelpick.core.snapshot.trial import Trial
from kernelpick.core.values import Candidate, Values
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.executors.process import Cancelled, ChildLost, Halted, OutOfTime, SetupError, never

# Loaded kernels are never unloaded, so the child is replaced after this many different candidates.
CANDIDATES_PER_CHILD = 1000
_log = logging.getLogger("kernelpick")


class Device(Protocol):
    """A measuring child, on this machine or another. `restart_s` is what replacing it costs."""

    machine: Machine
    restart_s: float

    def measure(
        self, method: str, arguments: Sequence[Any], timeout_s: float, deadline: float, cancelled: Cancelled
    ) -> Any:
        """As `Child.call`, with the GPU to itself."""

    def renew(self) -> None:
        """Has the next measurement start in a new child."""


class Runner:
    """Once `halted` is true, every call raises `Halted`, the one under way included."""

    def __init__(self, device: Device, timeout_s: float, halted: Cancelled = never) -> None:
        self.machine, self.restart_s = device.machine, device.restart_s
        self._device, self._timeout_s, self._halted = device, timeout_s, halted
        self._seen: set[Candidate] = set()

    def trial(self, op: str, candidate: Candidate, shape: Values, hopeless_us: float, deadline: float) -> Trial:
        try:
            trial: Trial = self._call("trial", [candidate], deadline, op, candidate, shape, hopeless_us)
        except ChildLost as lost:
            return self._blame(op, shape, lost)
        return trial

    def heat(
        self, op: str, candidates: Sequence[Candidate], shape: Values, rounds: int, deadline: float
    ) -> list[Trial]:
        """A trial for each candidate. When one takes the child down, the others start again without it."""
        failed: list[Trial] = []
        while rest := [c for c in candidates if all(trial.candidate != c for trial in failed)]:
            try:
                return [*self._call("heat", rest, deadline, op, rest, shape, rounds), *failed]
            except ChildLost as lost:
                failed.append(self._blame(op, shape, lost))
        return failed

    def floor(self, op: str, shape: Values, deadline: float) -> tuple[int, float | None]:
        """The weights' bytes and the time to read them. The figure only informs, so a failure is not an error."""
        try:
            result: tuple[int, float | None] = self._call("floor", [], deadline, op, shape)
        except (ChildLost, SetupError, OutOfTime) as error:
            _log.info("no memory floor for %s: %r", op, error)
            return 0, None
        return result

    def _blame(self, op: str, shape: Values, lost: ChildLost) -> Trial:
        if lost.note is None:
            raise SetupError(lost.detail) from None
        machine = self.machine
        source = machine.ops[op].variants[lost.note.variant].source
        return Trial(
            lost.note,
            source,
            shape["tokens"],
            lost.status,
            lost.detail,
            timing=machine.timing,
            cache_policy=machine.cache_policy,
        )

    def _call(self, method: str, candidates: Sequence[Candidate], deadline: float, *arguments: Any) -> Any:
        if len(self._seen) >= CANDIDATES_PER_CHILD:
            self._seen.clear()
            self._device.renew()
        self._seen.update(candidates)
        try:
            return self._device.measure(method, arguments, self._timeout_s, deadline, self._halted)
        except OutOfTime:
            if self._halted():
                raise Halted from None
            raise
