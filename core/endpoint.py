"""Asking a kernelpick server, within a time limit that holds whatever it does."""

from __future__ import annotations

import json
import logging
import re
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, NamedTuple

from kernelpick.core.errors import InputError, KernelpickError, show

_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|::1")
_TOKEN = re.compile(r"[!-~]{1,4096}")
_MAX_BYTES = 256 * 2**20
_asking = ContextVar("asking", default=False)
# httpx logs every request, which would put two lines in an engine's log at each poll.
logging.getLogger("httpx").addFilter(lambda record: not _asking.get())


class ServerError(KernelpickError):
    """A server gave no usable answer."""


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def detail(self) -> str:
        """The cause that a refusal gives, or nothing."""
        try:
            return "".join(c for c in str(json.loads(self.body)["detail"])[:2000] if c.isprintable() or c == "\n")
        except (ValueError, LookupError, TypeError, RecursionError):
            return ""


def without_secrets(url: str) -> str:
    return re.sub(r"^([\w+]+://)?.*@", r"\1", url).partition("?")[0]


def is_url(location: object) -> bool:
    return isinstance(location, str) and location.lower().startswith(("http://", "https://"))


def check_token(token: object, variable: str) -> None:
    """httpx would quote a bad header in its error."""
    if token is not None and not (isinstance(token, str) and _TOKEN.fullmatch(token)):
        raise InputError(f"a token must be printable ASCII without spaces; check {variable}")


class Endpoint:
    """Holds no connection, so it is safe across a fork. `name` is fit to print."""

    def __init__(self, url: str, timeout_s: float) -> None:
        import httpx  # Slow to import, and of no use to an engine that reads a file.

        self.name, self.timeout_s = without_secrets(url).rstrip("/"), timeout_s
        try:
            base = httpx.URL(url)
            is_valid = base.raw_host.decode().encode("idna") and (base.port is None or 0 < base.port < 2**16)
        except (httpx.InvalidURL, UnicodeError):
            is_valid = False
        if not (is_valid and is_url(url)):
            raise InputError(
                f"bad server URL {show(self.name)}. Write it as http://HOST:PORT, as in http://127.0.0.1:8470"
            )
        self._base, self.query = base.copy_with(userinfo=b""), base.query.decode()
        self._basic = (base.username, base.password) if base.userinfo else None
        self._tls: Any = None

    def request(
        self,
        failed: str,
        path: str,
        token: str | None,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
    ) -> Reply:
        """A `body` of JSON makes it a POST. Without an answer it raises `ServerError`, which begins with `failed`."""
        import httpx

        address = self._base.copy_with(path=self._base.path.rstrip("/") + path)
        address = address.copy_merge_params(query) if query else address
        sent = {**(headers or {}), **({"Content-Type": "application/json"} if body else {})}
        sent |= {"Authorization": f"Bearer {token}"} if token else {}
        # A proxy named by the environment cannot reach this machine's loopback.
        trust_env = address.scheme == "https" or not _LOOPBACK.fullmatch(address.host)
        reply: Future[Reply] = Future()
        clients: list[httpx.Client] = []

        def ask() -> None:
            mark = _asking.set(True)
            try:
                # Loading the certificates takes longer than a poll does.
                self._tls = self._tls or httpx.create_ssl_context(trust_env=trust_env)
                auth = None if token else self._basic
                with httpx.Client(timeout=self.timeout_s, trust_env=trust_env, verify=self._tls, auth=auth) as client:
                    clients.append(client)
                    with client.stream("POST" if body else "GET", address, headers=sent, content=body) as response:
                        content = bytearray()
                        for chunk in response.iter_bytes():
                            content += chunk
                            if len(content) > _MAX_BYTES:
                                break
                reply.set_result(Reply(response.status_code, response.headers, bytes(content)))
            except Exception as error:  # noqa: BLE001 - The environment's proxy and certificates fail in many ways.
                reply.set_exception(ServerError(f"{failed}: {error}"))
            finally:
                _asking.reset(mark)

        # The HTTP timeouts bound neither a name lookup nor an answer that trickles in, so the wait itself is bounded.
        try:
            threading.Thread(target=ask, name="kernelpick-request", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread at exit.
            ask()
        try:
            return reply.result(self.timeout_s)
        except TimeoutError:
            for client in clients:
                client.close()  # Ends the thread at the next byte.
            raise ServerError(f"{failed} within {self.timeout_s:g} s") from None

    def demand(self, path: str, token: str | None, query: Mapping[str, str], **more: Any) -> Reply:
        """As `request`, for a command. What the server refuses is bad input, and is told in its words."""
        reply = self.request(f"no answer from {self.name}", path, token, query, **more)
        if reply.status in (200, 304):
            return reply
        if reply.detail and 400 <= reply.status < 500 and reply.status not in (408, 429):
            is_old = reply.detail in ("Not Found", "Method Not Allowed")
            raise InputError(f"{self.name} refused: {f'it has no {path}. Upgrade it' if is_old else reply.detail}")
        raise ServerError(f"{self.name} answered with status {reply.status} {reply.detail}".rstrip())
