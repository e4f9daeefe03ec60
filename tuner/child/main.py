"""A child's loop: take a job, run it, answer."""

from __future__ import annotations

import logging
import multiprocessing
import os
import resource
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kernelpick.core.errors import InputError, LeftAloneError
from kernelpick.core.lifetime import die_with_parent
from kernelpick.kernels.authoring import building
from kernelpick.tuner.child.compiler import Compiler
from kernelpick.tuner.child.failures import DeviceSpoiled, summarise
from kernelpick.tuner.child.measurer import Measurer
from kernelpick.tuner.child.sizer import Sizer

_ROLES: dict[str, Any] = {"compiler": Compiler, "measurer": Measurer, "sizer": Sizer}
_ALARM_GRACE_S = 30


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[tuple[str, str]], None]) -> None:
        super().__init__(logging.WARNING)
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(("warning", record.getMessage()))


def serve(connection: Connection, log: str, role: str, arguments: tuple[Any, ...]) -> None:
    Path(log).unlink()  # The parent holds it open.
    # With core dumps on, ROCm answers a fault by writing the GPU's whole memory to disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    die_with_parent()
    # Under the parent's method a library's locks get names, of which Python warns when a child ends abruptly.
    multiprocessing.set_start_method(None, force=True)
    allowance_s = 0

    def note(payload: Any, kind: str = "note") -> None:
        # The kernel's alarm ends an orphan that hangs while holding the GIL, which no thread can.
        signal.alarm(allowance_s)
        connection.send((kind, payload))

    building.listeners.append(lambda what: note(what, "building"))
    try:
        # While ops load, a warning says why one will be missing.
        logging.getLogger("kernelpick").addHandler(forwarder := _Forwarder(connection.send))
        worker = _ROLES[role](note, *arguments)
        logging.getLogger("kernelpick").removeHandler(forwarder)
        answer: tuple[str, Any] = "result", None
        while True:
            signal.alarm(0)
            connection.send(answer)
            job, timeout_s = connection.recv()
            allowance_s = int(timeout_s) + _ALARM_GRACE_S
            signal.alarm(allowance_s)
            try:
                answer = "result", worker.run(job)
            except LeftAloneError as error:
                answer = "left_alone", str(error)
    except EOFError:
        pass
    except DeviceSpoiled as spoiled:
        connection.send(("lost", spoiled.args))
    except InputError as error:
        connection.send(("bad_input", str(error)))
    except Exception as error:  # noqa: BLE001 - the process boundary.
        connection.send(("setup_error", summarise(error)))
    os._exit(0)  # Without torch's teardown, which can hang on a spoiled device.
