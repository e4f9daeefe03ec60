"""Keeps several workers running on one listening socket."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

from kernelpick.core.errors import KernelpickError
from kernelpick.service.middleware.metrics import SHARED_FOLDER
from kernelpick.service.worker import STOP_S, STOP_SIGNALS, Orders

# -P: a folder named like one of our imports, in the working directory, is not run.
_COMMAND = [sys.executable, "-P", "-c", "from kernelpick.service.worker import main; main()"]
_WATCH_S = 0.1
# A worker that cannot start is not retried faster than this.
_RESTART_S = 2.0
_log = logging.getLogger("kernelpick")


@contextlib.contextmanager
def shared_folder() -> Iterator[Path]:
    try:
        folder = tempfile.TemporaryDirectory(prefix="kernelpick-", ignore_cleanup_errors=True)
    except OSError as error:
        raise KernelpickError(
            f"workers need a temporary folder: {error.strerror}. Set TMPDIR to one that you can write to"
        ) from None
    with folder as name:
        yield Path(name)


def supervise(orders: Orders, count: int, ready: Callable[[], None]) -> None:
    """Until SIGTERM or SIGINT. Connections wait in the socket's queue while no worker is up."""
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.append(received))
    ready()
    slots = [_Slot(orders) for _ in range(count)]
    try:
        while not signals:
            for slot in slots:
                slot.keep_filled()
            time.sleep(_WATCH_S)
    finally:
        _stop([slot.process for slot in slots if slot.process])


class _Slot:
    def __init__(self, orders: Orders) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self._orders = orders
        self._next_start = 0.0

    def keep_filled(self) -> None:
        if self.process and self.process.poll() is not None:
            _log.warning("worker %d ended with status %d; replacing it", self.process.pid, self.process.returncode)
            self.process.communicate()
            mark_process_dead(self.process.pid, self._orders.folder)  # type: ignore[no-untyped-call]
            self.process = None
        if self.process is None and time.monotonic() >= self._next_start:
            self._next_start = time.monotonic() + _RESTART_S
            try:
                self._start()
            except OSError as error:
                _log.warning("cannot start a worker: %s; trying again", error.strerror)

    def _start(self) -> None:
        self.process = subprocess.Popen(
            _COMMAND,
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[self._orders.listener_fd],
            env=os.environ | {SHARED_FOLDER: self._orders.folder},
            start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops the workers.
        )
        assert self.process.stdin is not None
        self.process.stdin.write(json.dumps(asdict(self._orders)).encode() + b"\n")
        _log.info("started worker %d", self.process.pid)


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + STOP_S
    for process in processes:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
        process.communicate()
