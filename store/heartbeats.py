"""A run that is killed cannot say so. It says that it lives, and its silence says the rest."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Any

from kernelpick.core.errors import KernelpickError
from kernelpick.store import tables
from kernelpick.store.encoding import utc

BEAT_S = 10.0
SILENT_S = 45.0


def heard_at(run: Mapping[Any, Any]) -> datetime:
    return utc(run["heartbeat_at"] or run["created_at"])


def status_of(run: Mapping[Any, Any]) -> str:
    is_silent = tables.now() - heard_at(run) > timedelta(seconds=SILENT_S)
    return "interrupted" if run["status"] == "running" and is_silent else str(run["status"])


def start(beat: Callable[[], object]) -> threading.Event:
    """Calls `beat` on a thread until the event is set."""
    stop = threading.Event()

    def run() -> None:
        while not stop.wait(BEAT_S):
            with contextlib.suppress(KernelpickError):  # The run's own writes report an outage.
                beat()

    threading.Thread(target=run, name="kernelpick-heartbeat", daemon=True).start()
    return stop
