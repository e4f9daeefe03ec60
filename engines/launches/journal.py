"""One process's part of a recording. It is whole after every launch, since engines' workers are often killed."""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import zlib
from pathlib import Path
from typing import Any

from kernelpick.core.errors import LeftAloneError
from kernelpick.core.files import write_whole
from kernelpick.engines.launches import limits

_SLOTS = limits.MAX_KERNELS + limits.MAX_LAUNCHES


class Journal:
    """Lines of JSON, each about one slot, and each slot's count in a mapped file. A later line replaces an earlier."""

    def __init__(self, folder: Path) -> None:
        self._tensors, stem = folder / limits.TENSORS, folder / limits.PARTS / os.urandom(8).hex()
        with stem.with_suffix(".counts").open("w+b") as file:
            file.write(bytes(8 * _SLOTS))
            file.flush()
            self.counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._lines = stem.with_suffix(".jsonl").open("ab", buffering=0)
        self._used = self._kept_bytes = 0

    def new_slot(self) -> int:
        if self._used == _SLOTS:
            raise LeftAloneError("the recording is full")
        self._used += 1
        return self._used - 1

    def write(self, slot: int, entry: dict[str, Any]) -> None:
        self._lines.write(json.dumps(entry | {"slot": slot}).encode() + b"\n")

    def save(self, content: bytes) -> str:
        name = hashlib.sha256(content).hexdigest()[:32]
        if not (self._tensors / name).exists():
            packed = zlib.compress(content, 1)
            if self._kept_bytes + len(packed) > limits.MAX_KEPT_BYTES:
                raise LeftAloneError(f"the tensors that are kept have reached {limits.MAX_KEPT_BYTES >> 20} MiB")
            self._kept_bytes += len(packed)
            write_whole(self._tensors / name, packed)
        return name


def read_journal(lines: Path) -> list[dict[str, Any]]:
    """Each slot's latest entry, with its `count`. A process that was killed may have left half a line."""
    counts = memoryview(lines.with_suffix(".counts").read_bytes()).cast("q")
    entries = {entry.pop("slot"): entry for entry in map(json.loads, lines.read_bytes().split(b"\n")[:-1])}
    return [entry | {"count": counts[slot]} for slot, entry in entries.items()]
