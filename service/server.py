"""Starting a server: its address, its checks, and one worker or several."""

from __future__ import annotations

import errno
import ipaddress
import socket
from collections.abc import Callable

from kernelpick.core.errors import InputError
from kernelpick.service import supervisor, worker
from kernelpick.service.live import Live
from kernelpick.service.middleware.auth import READ, Tokens
from kernelpick.service.middleware.log import Log


def serve(
    db: str,
    host: str,
    port: int,
    ready: Callable[[str], None],
    *,
    workers: int = 1,
    no_auth: bool = False,
    request_log: bool = True,
) -> None:
    """Calls `ready` with the URL, then serves until SIGTERM or SIGINT. A refused address leaves the database alone."""
    tokens = Tokens.from_environment()
    with listen(host, port, loopback_only=not (tokens.read or no_auth)) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        if workers == 1:
            worker.run(listener, Live(db), tokens, request_log, lambda: ready(url))
            return
        with supervisor.shared_folder() as folder:
            # Refuses a bad database once, and prepares its schema before the workers could race to.
            Live(db, folder).close()
            with Log(tokens.by_name.values()).running():
                orders = worker.Orders(db, listener.fileno(), str(folder), request_log)
                supervisor.supervise(orders, workers, lambda: ready(url))


def listen(host: str, port: int, loopback_only: bool = True) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f"other machines can reach {host}, and {READ} is not set. Set it (`openssl rand -hex 32` makes one), "
                "or give --no-auth on a network that you trust"
            )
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
