"""This machine's compiling children for one target, shared fairly among the devices that they build for."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from kernelpick.core.hardware.target import Target
from kernelpick.tuner.child.jobs import Job, R
from kernelpick.tuner.executors.process import Cancelled, Child, OutOfTime

# Triton keeps every kernel that it has compiled, with the text of each stage.
BUILDS_PER_CHILD = 100
_POLL_S = 0.1


class LocalCompilers:
    """A free child goes to the waiting user that holds the fewest, so one user alone gets them all."""

    def __init__(self, modules: Sequence[str], target: Target, lds_bytes: int, count: int) -> None:
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        self.users: set[object] = set()
        self._uses = {Child("compiler", (modules, target, lds_bytes), environment): 0 for _ in range(count)}
        self._idle = list(self._uses)
        self._held: Counter[object] = Counter()
        self._waiting: dict[object, object] = {}
        self._changed = threading.Condition()

    def compile(self, user: object, job: Job[R], timeout_s: float, cancelled: Cancelled) -> R:
        child = self._take(user, cancelled)
        try:
            self._uses[child] += 1
            if self._uses[child] % BUILDS_PER_CHILD == 0:
                child.stop()
            return child.call(job, timeout_s, cancelled=cancelled)
        finally:
            with self._changed:
                self._idle.append(child)
                self._held[user] -= 1
                self._changed.notify_all()

    def _take(self, user: object, cancelled: Cancelled) -> Child:
        ticket = object()
        with self._changed:
            self._waiting[ticket] = user
            try:
                while not cancelled():
                    if self._idle and ticket is min(self._waiting, key=lambda t: self._held[self._waiting[t]]):
                        self._held[user] += 1
                        return self._idle.pop()  # The one used last, so that no more are started than are needed.
                    self._changed.wait(_POLL_S)
                raise OutOfTime
            finally:
                del self._waiting[ticket]
                self._changed.notify_all()

    def close(self) -> None:
        # A child takes a while to free its memory, so all are stopped at once.
        with ThreadPoolExecutor(len(self._uses)) as threads:
            list(threads.map(Child.stop, self._uses))
