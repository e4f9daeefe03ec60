"""A child does not outlive its parent."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import signal
import threading


def die_with_parent(pipe: int | None = None) -> None:
    """For a child that leads its own process group.

    Unless `multiprocessing` started it, it names a `pipe` whose other end only the parent holds.
    """

    def watch(sentinel: int) -> None:
        multiprocessing.connection.wait([sentinel])
        os.killpg(0, signal.SIGKILL)

    if parent := multiprocessing.parent_process():
        pipe = parent.sentinel
    if pipe is not None:
        threading.Thread(target=watch, args=(pipe,), daemon=True).start()
