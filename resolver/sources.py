"""Where a resolver's snapshot comes from: a server, a file or the package."""

from __future__ import annotations

import logging
import os
import re
import time
from pathlib import Path

from kernelpick.core.errors import InputError, KernelpickError, show
from kernelpick.core.snapshot import MAX_BYTES, Snapshot, shipped

_log = logging.getLogger("kernelpick")
_MAX_TIMEOUT_S = 86400
_LIKE_AN_ADDRESS = re.compile(r"[\w+]+://.*|[\w.-]+:[0-9]+/?")
_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|::1")


class ServerError(KernelpickError):
    """A server gave no usable snapshot."""


def load(source: str | os.PathLike[str] | None, timeout_s: float) -> Snapshot:
    """A server that cannot answer must not stop an engine, so it gives way to the shipped winners, with a warning."""
    try:
        return shipped() if source is None else fetch(source, timeout_s)
    except ServerError as error:
        _log.warning("kernelpick: %s; using the shipped winners", error)
        return shipped()


def fetch(source: str | os.PathLike[str], timeout_s: float) -> Snapshot:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a source is a server's URL or a snapshot file's path, got {show(source)}")
    if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        return _download(source, timeout_s)
    path = os.path.expanduser(source)  # noqa: PTH111 - Path's raises for an unknown user.
    if _LIKE_AN_ADDRESS.fullmatch(path) and not os.path.exists(path):  # noqa: PTH110 - Path's can raise.
        raise InputError(
            f"{show(_without_password(path))} is neither a snapshot file nor a server's URL, "
            "which begins with http:// or https://"
        )
    return Snapshot.from_file(Path(path))


def _without_password(url: str) -> str:
    return re.sub(r"//.*@", "//", url)


def _download(url: str, timeout_s: float) -> Snapshot:
    import httpx  # Slow to import, and of no use to an engine that reads a file.

    server = _without_password(url)
    if not isinstance(timeout_s, int | float) or not 0 < timeout_s <= _MAX_TIMEOUT_S:
        raise InputError(f"timeout_s must be above 0 and at most {_MAX_TIMEOUT_S} seconds, got {show(timeout_s)}")
    try:
        base = httpx.URL(url)
        address = base.copy_with(path=f"{base.path.rstrip('/')}/v1/snapshot")
        is_valid = address.raw_host.decode().encode("idna") and (address.port is None or 0 < address.port < 2**16)
    except (httpx.InvalidURL, UnicodeError):
        is_valid = False
    if not is_valid:
        raise InputError(f"bad server URL {show(server)}. Write it as http://HOST:PORT, as in http://127.0.0.1:8470")
    # A proxy named by the environment cannot reach this machine's loopback.
    trust_env = address.scheme == "https" or not _LOOPBACK.fullmatch(address.host)
    deadline, body = time.monotonic() + timeout_s, bytearray()
    try:
        with httpx.stream("GET", address, timeout=timeout_s, trust_env=trust_env) as response:
            if response.status_code != 200:
                raise InputError(f"it answered with status {response.status_code}")
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > MAX_BYTES:
                    break
                if time.monotonic() > deadline:
                    raise InputError(f"its answer took over {timeout_s} s")
        return Snapshot.from_json(bytes(body), "its answer")
    # The last four also come of the environment's proxy and certificate settings.
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OSError, ImportError) as error:
        raise ServerError(f"no snapshot from {server}: {error}") from None
