"""A recording as a campaign. A child process imports its kernels, since the tuner's own never imports torch."""

from __future__ import annotations

import json
import operator
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.engines.launches.reading import Recording
from kernelpick.tuner.campaign.definition import Workload
from kernelpick.tuner.campaign.limits import MAX_WORKLOADS


def recorded_workloads(folder: Path, modules: Sequence[str]) -> tuple[list[Workload], dict[str, str]]:
    """The most work first: one long prefill outweighs many decodes.

    Also gives what there is to say of kernels, by their names.
    """
    if not Recording(folder).kernels:
        return [], {}
    with tempfile.NamedTemporaryFile() as output:
        command = [sys.executable, "-P", "-m", "kernelpick.engines.launches.workloads", output.name, folder, *modules]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)  # type: ignore[arg-type]
        if not (text := output.read()):
            cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
            raise KernelpickError(f"the process that imports the kernels of {folder} ended: {cause[:500]}")
    if error := (found := json.loads(text)).get("error"):
        raise InputError(error)
    listed = sorted(found["workloads"], key=lambda own: -sum(map(operator.mul, own["weight"], own["tokens"])))
    return [Workload(**workload) for workload in listed[:MAX_WORKLOADS]], found["notes"]
