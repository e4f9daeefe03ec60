"""Talking to a kernelpick server."""

from __future__ import annotations

import json
import logging
import re
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from kernelpick.core.errors import InputError, KernelpickError, show
from kernelpick.core.snapshot.document import MAX_BYTES, Snapshot
from kernelpick.core.usage.counts import Usage
from kernelpick.core.values import spell

_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|::1")
_TOKEN = re.compile(r"[!-~]{1,4096}")
_asking = ContextVar("asking", default=False)
# httpx logs every request, which would put two lines in an engine's log at each poll.
logging.getLogger("httpx").addFilter(lambda record: not _asking.get())


class ServerError(KernelpickError):
    """A server gave no usable answer."""


def without_secrets(url: str) -> str:
    return re.sub(r"^([\w+]+://)?.*@", r"\1", url).partition("?")[0]


class Server:
    """Holds no connection, so it is safe across a fork. `name` is fit to print."""

    def __init__(self, url: str, timeout_s: float, token: str | None, report_token: str | None) -> None:
        import httpx  # Slow to import, and of no use to an engine that reads a file.

        self.name, self.timeout_s = without_secrets(url).rstrip("/"), timeout_s
        try:
            base = httpx.URL(url)
            is_valid = base.raw_host.decode().encode("idna") and (base.port is None or 0 < base.port < 2**16)
        except (httpx.InvalidURL, UnicodeError):
            is_valid = False
        if not is_valid:
            raise InputError(
                f"bad server URL {show(self.name)}. Write it as http://HOST:PORT, as in http://127.0.0.1:8470"
            )
        # httpx would quote a bad header in its error.
        if not all(
            value is None or (isinstance(value, str) and _TOKEN.fullmatch(value)) for value in (token, report_token)
        ):
            raise InputError(
                "a token must be printable ASCII without spaces; check KERNELPICK_TOKEN and KERNELPICK_REPORT_TOKEN"
            )
        self._base, self.query = base.copy_with(userinfo=b""), base.query.decode()
        self._basic = (base.username, base.password) if base.userinfo else None
        self._tokens = {"GET": token, "POST": report_token}
        self._tls: Any = None

    def live(self, known: str | None = None) -> tuple[Snapshot, bytes] | None:
        """The live snapshot and its document; None if its digest is `known`."""
        body = self._request("GET", "/v1/snapshot", {"If-None-Match": f'"{known}"'} if known else {})
        return None if body is None else (self._parse(body), body)

    def named(self, digest: str) -> tuple[Snapshot, bytes]:
        body = self._request("GET", f"/v1/snapshots/{digest}", {}) or b""
        if (snapshot := self._parse(body)).digest != digest:
            raise ServerError(f"{self.name} answered with another snapshot, {snapshot.digest[:12]}")
        return snapshot, body

    def report(self, usages: Sequence[Usage]) -> str | None:
        """Gives the server's reason, if it rejected some of the counts."""
        counts = [
            {"op": u.op, "target": u.target, "toolchain": spell(u.toolchain, ","), "shape": u.shape}
            | {"hits": u.hits, "misses": u.misses}
            for u in usages
        ]
        receipt = self._request("POST", "/v1/usage", {}, {"counts": counts})
        try:
            return str(json.loads(receipt or b"")["reasons"][0])[:500]
        except (ValueError, LookupError, TypeError, RecursionError):
            return None

    def _parse(self, body: bytes) -> Snapshot:
        try:
            return Snapshot.from_json(body, "its answer")
        except InputError as error:
            raise ServerError(f"no snapshot from {self.name}: {error}") from None

    def _request(self, method: str, path: str, headers: dict[str, str], document: object = None) -> bytes | None:
        import httpx

        failed = f"no snapshot from {self.name}" if method == "GET" else f"cannot report usage to {self.name}"
        address = self._base.copy_with(path=self._base.path.rstrip("/") + path)
        if token := self._tokens[method]:
            headers["Authorization"] = f"Bearer {token}"
        # A proxy named by the environment cannot reach this machine's loopback.
        trust_env = address.scheme == "https" or not _LOOPBACK.fullmatch(address.host)
        deadline, body = time.monotonic() + self.timeout_s, bytearray()
        mark = _asking.set(True)
        try:
            # Loading the certificates takes longer than a poll does.
            self._tls = self._tls or httpx.create_ssl_context(trust_env=trust_env)
            options = {"timeout": self.timeout_s, "trust_env": trust_env, "verify": self._tls}
            options["auth"] = None if token else self._basic
            with httpx.stream(method, address, headers=headers, json=document, **options) as response:
                status = response.status_code
                if status == 304 and "If-None-Match" in headers:
                    return None
                if status not in (200, 202):
                    variable = "KERNELPICK_TOKEN" if method == "GET" else "KERNELPICK_REPORT_TOKEN"
                    fix = f". Set {variable} to the server's" if status in (401, 403) else ""
                    raise ServerError(f"{failed}: it answered with status {status}{fix}")
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > MAX_BYTES:
                        break
                    if time.monotonic() > deadline:
                        raise ServerError(f"{failed}: its answer took over {self.timeout_s} s")
        # The last four also come of the environment's proxy and certificate settings.
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, OSError, ImportError) as error:
            raise ServerError(f"{failed}: {error}") from None
        finally:
            _asking.reset(mark)
        return bytes(body)
