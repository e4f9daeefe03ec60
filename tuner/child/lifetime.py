"""A child does not outlive its parent."""

from __future__ import annotations

import multiprocessing
import os
import signal


def die_with_parent() -> None:
    """For a thread of a child that leads its own process group."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)
