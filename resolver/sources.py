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
    return Snapshot.from_file(Path(source))


def _download(url: str, timeout_s: float) -> Snapshot:
    import httpx  # Slow to import, and of no use to an engine that reads a file.

    server = re.sub(r"//[^/]*@", "//", url)  # Without any password.
    deadline, body = time.monotonic() + timeout_s, bytearray()
    try:
        with httpx.stream("GET", f"{url.rstrip('/')}/v1/snapshot", timeout=timeout_s) as response:
            if response.status_code != 200:
                raise InputError(f"it answered with status {response.status_code}")
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > MAX_BYTES:
                    break
                if time.monotonic() > deadline:
                    raise InputError(f"its answer took over {timeout_s} s")
        return Snapshot.from_json(bytes(body), "its answer")
    except httpx.InvalidURL as error:
        raise InputError(f"bad server URL {show(server)}: {error}") from None
    except (httpx.HTTPError, InputError) as error:
        raise ServerError(f"no snapshot from {server}: {error}") from None
