"""The tuner's end of one actor: a device and compilers like the local ones."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

from kernelpick.tuner.child.jobs import Job, R
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.executors.driver import Driver
from kernelpick.tuner.executors.process import Cancelled, ChildLost, OutOfTime, WorkerLost

# A node that goes down may lose a child first. So a death counts only if the node outlives it by this long.
_OUTLIVE_S = 1.0


class Remote:
    """Every call raises `WorkerLost` once the actor or its node is gone."""

    machine: Machine
    restart_s: float

    def __init__(self, driver: Driver, actor: int) -> None:
        self.users: set[object] = set()
        self._driver, self._actor = driver, actor
        self._tickets = itertools.count()
        self._renew = False

    def await_placement(self, timeout_s: float, cancelled: Cancelled) -> None:
        try:
            self._await("ping", (), time.monotonic() + timeout_s, cancelled)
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
        with contextlib.suppress(EOFError, OSError):
            self._driver.kill(self._actor)

    def _run(self, method: str, arguments: Sequence[Any], deadline: float, cancelled: Cancelled) -> Any:
        ticket = next(self._tickets)
        try:
            result = self._await("run", (ticket, method, *arguments), deadline, cancelled)
        except OutOfTime:
            self._driver.forget(self._driver.send(self._actor, "cancel", (ticket,)))
            raise
        if isinstance(result, ChildLost) and result.status == "crash":
            time.sleep(_OUTLIVE_S)
            # An actor answers for a while after its node has died, but no new task starts there.
            for sign in (None, "ping"):
                self._await(sign, (), deadline + _OUTLIVE_S, cancelled)
        if isinstance(result, Exception):
            raise result
        return result

    def _await(self, method: str | None, arguments: Sequence[Any], deadline: float, cancelled: Cancelled) -> Any:
        try:
            call = self._driver.send(self._actor, method, arguments)
            try:
                while not cancelled() and time.monotonic() <= deadline:
                    for answer in self._driver.poll(call):
                        return answer
                raise OutOfTime
            finally:
                self._driver.forget(call)
        except (EOFError, OSError):
            raise WorkerLost("the connection to the Ray cluster has ended") from None
