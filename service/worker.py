"""One process that serves: the only one, or a supervisor's child."""

from __future__ import annotations

import gc
import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from kernelpick.service.app import LAST_FLUSH_S, assemble
from kernelpick.service.live import Live
from kernelpick.service.middleware.auth import Tokens
from kernelpick.service.middleware.log import Log

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
DRAIN_S = 4
# Under the 10 s that Docker gives a container.
STOP_S = DRAIN_S + LAST_FLUSH_S + 2


@dataclass(frozen=True)
class Orders:
    """What a child reads on stdin. As arguments, they would show the database's password to `ps`."""

    db: str = field(repr=False)
    listener_fd: int
    folder: str
    request_log: bool


def uvicorn_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app, log_config=None, log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=DRAIN_S
    )
    return uvicorn.Server(config)


def run(listener: socket.socket, live: Live, tokens: Tokens, request_log: bool, ready: Callable[[], None]) -> None:
    # Loading a large snapshot would set off several full collections, each of which stops every request.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    log = Log(tokens.by_name.values())
    server = uvicorn_server(assemble(live, tokens, log if request_log else None))
    # uvicorn raises a signal again once it has shut down. Unhandled, that would lose the log's end and exit non-zero.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    ready()
    with log.running():
        server.run([listener])


def main() -> None:
    if not (line := sys.stdin.readline()):
        return
    orders = Orders(**json.loads(line))
    orphaned = threading.Event()
    threading.Thread(target=_end_with_parent, args=(orphaned,), daemon=True).start()
    live = Live(orders.db, Path(orders.folder), patient=True)
    run(socket.socket(fileno=orders.listener_fd), live, Tokens.from_environment(), orders.request_log, lambda: None)
    if orphaned.is_set():
        shutil.rmtree(orders.folder, ignore_errors=True)


def _end_with_parent(orphaned: threading.Event) -> None:
    """The parent holds stdin open for as long as it lives, so this works after SIGKILL too."""
    os.read(0, 1)
    orphaned.set()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_S)
    os._exit(1)
