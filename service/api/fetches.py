"""Which snapshots engines have fetched, on its way to the database, where `snapshot prune` reads it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection

from kernelpick.core.errors import KernelpickError

_FLUSH_S = 1.0
# A fleet asks for the live one all the time, and one write in this long says as much.
_AGAIN_S = 60.0


class Fetches:
    def __init__(self, write: Callable[[Collection[str]], None]) -> None:
        self._write = write
        self._waiting: set[str] = set()
        self._written: dict[str, float] = {}

    def add(self, digest: str) -> None:
        self._waiting.add(digest)

    def flush(self) -> None:
        now = time.monotonic()
        self._written = {digest: at for digest, at in self._written.items() if now - at < _AGAIN_S}
        if due := self._waiting.copy() - self._written.keys():
            with contextlib.suppress(KernelpickError):  # They go on waiting.
                self._write(due)
                self._waiting -= due
                self._written |= dict.fromkeys(due, now)

    def follow(self, stop: threading.Event) -> None:
        while not stop.wait(_FLUSH_S):
            self.flush()
        self.flush()
