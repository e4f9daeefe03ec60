"""Counts, times and logs each request."""

from __future__ import annotations

import time
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelpick.service.middleware.limits import MAX_URL_BYTES
from kernelpick.service.middleware.log import Log
from kernelpick.service.middleware.metrics import Metrics


class Observer:
    def __init__(self, app: ASGIApp, metrics: Metrics, log: Log | None) -> None:
        self._app, self._metrics, self._log = app, metrics, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        status, start = 500, time.perf_counter()

        def noting(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            seconds = time.perf_counter() - start
            self._metrics.request(getattr(scope.get("route"), "path", "other"), status, seconds)
            if self._log and not self._log.add(_line(scope, status, seconds)):
                self._metrics.log_line_dropped()


def _line(scope: Scope, status: int, seconds: float) -> str:
    """The path is left escaped as it came. The query is left out: it is where people put a token by mistake."""
    client, path = scope.get("client") or ("-",), scope.get("raw_path") or b"-"
    shown = path.decode("latin-1") if len(path) <= MAX_URL_BYTES else "-"
    address = client[0][:64].replace(" ", "")  # Behind a proxy on loopback, this comes from a header.
    return f"{address} {scope['method'][:16]} {shown} {status} {seconds * 1000:.2f}ms"
