"""Builds that a variant makes at a call. They take minutes, and the tuner must not take one for a hang."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

_BEAT_S = 0.5
# A build that waits on the lock of one that was killed never ends.
_LONGEST_S = 2 * 3600
listeners: list[Callable[[str], None]] = []


@contextlib.contextmanager
def building(what: str) -> Iterator[None]:
    """Tells the listeners, again and again, until the block ends."""
    done = threading.Event()

    def beat() -> None:
        end = time.monotonic() + _LONGEST_S
        while not done.wait(_BEAT_S) and time.monotonic() < end:
            for listener in listeners:
                listener(what)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
