"""A recording's folder: made ready for a program, and then its processes' journals made into one manifest."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelpick.core.errors import InputError, show
from kernelpick.core.files import write_whole
from kernelpick.core.usage.recordings import MANIFEST
from kernelpick.engines.launches import FOLDER, KEEP, limits
from kernelpick.engines.launches.journal import read_journal


def prepare(folder: Path, keep: Sequence[str] = ()) -> dict[str, str]:
    """Gives the variables under which a process records there."""
    if strange := [name for name in keep if not name.isidentifier()]:
        raise InputError(f"--keep takes the name of a kernel's argument, got {show(strange[0])}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"{folder} is not empty. Name a new folder, or remove this one")
        for name in (limits.PARTS, limits.TENSORS):
            (folder / name).mkdir()
    except OSError as error:
        raise InputError(
            f"cannot record into {folder}: {error.strerror}. Name a folder that you can write to"
        ) from None
    return {FOLDER: str(folder.absolute()), KEEP: ",".join(keep)}


def merge(folder: Path) -> list[dict[str, Any]]:
    """Writes the manifest. Gives its kernels, the most launched first."""
    kernels: dict[tuple[str, str], dict[str, Any]] = {}
    launches: dict[tuple[str, str, str], dict[str, Any]] = {}
    for part in sorted((folder / limits.PARTS).glob("*.jsonl")):
        entries, own = read_journal(part), {}
        for entry in (entry for entry in entries if "name" in entry):
            count = entry.pop("count")
            kernel = kernels.setdefault((entry["name"], entry["source"]), entry | {"launches": 0, "distinct": []})
            kernel["launches"] += count
            kernel["left_alone"] = kernel["left_alone"] or entry["left_alone"]
            own[entry["name"]] = kernel
        for entry in (entry for entry in entries if "kernel" in entry):
            kernel = own[entry.pop("kernel")]
            kernel["launches"] += entry["count"]
            if (known := launches.setdefault((kernel["name"], kernel["source"], entry.pop("key")), entry)) is not entry:
                known["count"] += entry["count"]
    listed = sorted(kernels.values(), key=lambda kernel: (-kernel["launches"], kernel["name"]))[: limits.MAX_KERNELS]
    room = limits.MAX_MANIFEST_BYTES - len(json.dumps(listed)) - 1024
    for key, entry in sorted(launches.items(), key=lambda pair: -pair[1]["count"])[: limits.MAX_LAUNCHES]:
        if (room := room - len(json.dumps(entry)) - 2) > 0:
            kernels[key[:2]]["distinct"].append(entry)
    text = json.dumps({"format": limits.FORMAT, "kernels": listed})
    write_whole(folder / MANIFEST, text.encode())
    shutil.rmtree(folder / limits.PARTS, ignore_errors=True)
    used = set(re.findall(r'"blob": "(\w+)"', text))
    for file in (folder / limits.TENSORS).iterdir():
        if file.name not in used:
            file.unlink(missing_ok=True)
    return listed
