"""Telling a recording of Triton launches from a campaign or a module. `engines/launches` writes and reads them."""

from __future__ import annotations

import os

MANIFEST = "recording.json"


def is_recording(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(path, MANIFEST))  # noqa: PTH113, PTH118 - Path's can raise.
