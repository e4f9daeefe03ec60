"""The driver's end of one actor: a device and compilers like the local ones."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

import ray

from kernelpick.tuner.child.jobs import Job, R
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.executors.process import Cancelled, ChildLost, OutOfTime, WorkerLost

_POLL_S = 0.1
# A node that goes down may lose a child first. So a death counts only if the node outlives it by this long.
_OUTLIVE_S = 1.0


class Remote:
    """Every call raises `WorkerLost` once the actor or its node is gone."""

    machine: Machine
    restart_s: float

    def __init__(self, actor: Any, placement: Any) -> None:
        self.users: set[object] = set()
        self._actor, self._placement = actor, placement
        self._tickets = itertools.count()
        self._renew = False

    def await_placement(self, timeout_s: float, cancelled: Cancelled) -> None:
        try:
            _await(self._actor.ping.remote(), time.monotonic() + timeout_s, cancelled)
        except OutOfTime:
            raise WorkerLost(
                f"Ray did not place it within {timeout_s:g} s. See what holds its GPU: `ray status`"
            ) from None

    def start(self, modules: Sequence[str], use_gpu: bool, cores: int, cancelled: Cancelled) -> None:
        self.machine, self.restart_s = self._run("start", (modules, use_gpu, cores), math.inf, cancelled)

    def measure(self, job: Job[R], timeout_s: float, deadline: float, cancelled: Cancelled) -> R:
        renew, self._renew = self._renew, False
        result: R = self._run("measure", (job, timeout_s, renew), deadline, cancelled)
        return result

    def renew(self) -> None:
        self._renew = True

    def compile(self, user: object, job: Job[R], timeout_s: float, cancelled: Cancelled) -> R:
        result: R = self._run("compile", (job, timeout_s), math.inf, cancelled)
        return result

    def close(self) -> None:
        ray.kill(self._actor)

    def _run(self, method: str, arguments: Sequence[Any], deadline: float, cancelled: Cancelled) -> Any:
        ticket = next(self._tickets)
        try:
            result = _await(self._actor.run.remote(ticket, method, *arguments), deadline, cancelled)
        except OutOfTime:
            self._actor.cancel.remote(ticket)
            raise
        if isinstance(result, ChildLost) and result.status == "crash":
            time.sleep(_OUTLIVE_S)
            # An actor answers for a while after its node has died, but no new task starts there.
            task = _nothing.options(scheduling_strategy=self._placement).remote()
            for answer in (task, self._actor.ping.remote()):
                _await(answer, deadline + _OUTLIVE_S, cancelled)
        if isinstance(result, Exception):
            raise result
        return result


@ray.remote(num_cpus=0, max_retries=0)
def _nothing() -> None:
    pass


def _await(answer: Any, deadline: float, cancelled: Cancelled) -> Any:
    while not cancelled() and time.monotonic() <= deadline:
        try:
            return ray.get(answer, timeout=_POLL_S)
        except ray.exceptions.GetTimeoutError:
            continue
        except ray.exceptions.RayError as error:
            raise WorkerLost(_cause(error)) from None
    raise OutOfTime


def _cause(error: Exception) -> str:
    """Ray's messages run to many lines, and may hold a traceback, whose last line says the most."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    has_traceback = isinstance(error, ray.exceptions.RayTaskError) or "Traceback" in str(error)
    return lines[-1][:200] if has_traceback else f"its actor or node is gone ({type(error).__name__})"
