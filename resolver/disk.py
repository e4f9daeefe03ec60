"""A server's last good snapshot, and the pinned ones, kept on disk for when it cannot be reached."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

from kernelpick.core.errors import InputError
from kernelpick.core.files import write_whole
from kernelpick.core.snapshot.document import Snapshot

LIVE = "live"
_MAX_FILES = 8


class DiskCache:
    """Ranks and engines may share a folder: a file appears whole or not at all, and is verified when it is read."""

    def __init__(self, folder: Path, server: str) -> None:
        self.folder = folder / hashlib.sha256(server.encode()).hexdigest()[:16]

    def read(self, name: str) -> Snapshot | None:
        """`name` is `LIVE` or a digest. None if there is no such file, or it is damaged."""
        try:
            snapshot = Snapshot.from_file(self.folder / f"{name}.json")
        except InputError:
            return None
        return snapshot if name in (LIVE, snapshot.digest) else None

    def size(self, name: str) -> int | None:
        try:
            return (self.folder / f"{name}.json").stat().st_size
        except OSError:
            return None

    def write(self, name: str, document: bytes) -> None:
        """Raises `OSError`, and then leaves the earlier file as it was."""
        self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / f"{name}.json", document, mode=0o600)
        with contextlib.suppress(OSError):  # Another process may be tidying too.
            others = [path for path in self.folder.glob("*.json") if path.stem != LIVE]
            for path in sorted(others, key=lambda path: -path.stat().st_mtime)[_MAX_FILES:]:
                path.unlink()
