"""Writing a file that others may be reading."""

from __future__ import annotations

import os
from pathlib import Path


def write_whole(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Raises `OSError`, and then leaves the earlier file as it was. The umask applies to `mode`."""
    partial = path.absolute().parent / f".{os.urandom(8).hex()}.partial"
    file = os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")
    try:
        with file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
