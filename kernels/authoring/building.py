"""Builds that a variant makes at a call. They take minutes, and the tuner must not take one for a hang."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

_BEAT_S = 0.5
listeners: list[Callable[[str], None]] = []


@contextlib.contextmanager
def building(what: str) -> Iterator[None]:
    """Tells the listeners, again and again, until the block ends."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_BEAT_S):
            for listener in listeners:
                listener(what)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
