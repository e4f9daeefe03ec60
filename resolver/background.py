"""The thread that keeps a resolver in touch with its server, through forks and until it is dropped."""

from __future__ import annotations

import atexit
import logging
import os
import random
import threading
import weakref
from collections.abc import Callable

_JITTER = 0.25
_running: weakref.WeakSet[Background] = weakref.WeakSet()
_log = logging.getLogger("kernelpick")


class Background:
    """Calls `tick` about every `period_s`, `forked` first in a forked child, and `last` when the process exits.

    The thread holds this object weakly, so it ends when the owner of those methods is dropped.
    """

    def __init__(
        self, period_s: float | None, tick: Callable[[], None], forked: Callable[[], None], last: Callable[[], None]
    ) -> None:
        self._period_s, self._tick, self._forked, self._last = period_s, tick, forked, last
        self._start()
        _running.add(self)

    def _start(self) -> None:
        self._stop = threading.Event()
        if self._period_s is not None:
            arguments = (weakref.ref(self), self._stop, self._period_s)
            threading.Thread(target=_run, args=arguments, name="kernelpick-resolver", daemon=True).start()

    def stop(self) -> None:
        _running.discard(self)
        self._stop.set()


def _run(owner: weakref.ref[Background], stop: threading.Event, period_s: float) -> None:
    # Its own generator: ranks that were seeded alike must not poll in step, nor an engine's draws be disturbed.
    draw = random.Random()
    while not stop.wait(period_s * draw.uniform(1 - _JITTER, 1 + _JITTER)) and (background := owner()):
        try:
            background._tick()
        except Exception:  # noqa: BLE001 - the thread's boundary; polling must go on.
            _log.exception("kernelpick: polling failed")
        del background


def _after_fork() -> None:
    for background in list(_running):
        background._forked()
        background._start()


def _at_exit() -> None:
    for background in list(_running):
        background._last()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
