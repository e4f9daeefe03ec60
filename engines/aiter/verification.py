"""Asks a new AITER process, with an export's settings, what it picks. It can first rebuild AITER's modules."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelpick.core.errors import KernelpickError
from kernelpick.core.snapshot.imported.rows import ImportedRow

_TIMEOUT_S = 600


@dataclass(frozen=True)
class Verified:
    """Of the rows for the device that AITER found: how many it picks, and what it does in place of the others.

    `unbuilt` are the modules that lack a row.
    """

    device: str
    picked: int
    wrong: Sequence[str]
    unbuilt: Sequence[str]


def verify(
    tuned: Sequence[ImportedRow], new: Sequence[ImportedRow], variables: Mapping[str, str], rebuild: bool
) -> Verified:
    """`tuned` rows are looked up, and `new` ones must be built. A rebuild has no timeout, and reports to stderr."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "rows")).write_bytes(pickle.dumps((tuned, new, rebuild)))
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", "kernelpick.engines.aiter.ops.lookups", path],
                env={**os.environ, **variables, "AITER_REBUILD": "0", "AITER_ONLINE_TUNE": "0"},
                stdout=subprocess.DEVNULL,
                stderr=None if rebuild else subprocess.PIPE,
                timeout=None if rebuild else _TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise KernelpickError(f"AITER gave no answer within {_TIMEOUT_S} s") from None
        if done.returncode:
            said = (done.stderr or b"").decode(errors="replace").strip().splitlines()
            raise KernelpickError(f"AITER's process ended with status {done.returncode}: {''.join(said[-1:])}")
        answer: Verified | str = pickle.loads(path.read_bytes())
    if isinstance(answer, str):
        raise KernelpickError(answer)
    return answer
