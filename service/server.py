"""Running the app under uvicorn."""

from __future__ import annotations

import errno
import socket
from collections.abc import Callable

import uvicorn

from kernelpick.core.errors import InputError
from kernelpick.service.app import create_app


def serve(db: str, host: str, port: int, ready: Callable[[str], None]) -> None:
    """Calls `ready` with the URL, then serves until interrupted. A port in use leaves the database alone."""
    with _listen(host, port) as listener:
        app = create_app(db)
        ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InputError(
                f"port {port} on {host} is in use. Stop what holds it, or choose another with --port"
            ) from None
        raise InputError(f"cannot listen on {host} port {port}: {error}. Check --host and --port") from None
    # Accepted connections inherit this. Without it, a reply's header and body wait 40 ms for each other.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
