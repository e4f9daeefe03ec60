"""Starting one side's engine in a child process, and saying why when it fails."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.engines.comparison.job import DRIVERS, EngineJob, Measurement

_SWITCHES = ("KERNELPICK_APPLY", "KERNELPICK_SOURCE", "KERNELPICK_PIN")
# An engine's workers log their tracebacks, and its front end raises only that they failed.
_LOGGED_ERROR = re.compile(
    r"(?:\bERROR\b[^\]]*\] |hit an exception: Traceback.*\n(?: .*\n)+)([\w.]*(?:Error|Exception)\b.*)"
)
_SECONDHAND = re.compile(r"EngineDeadError|root cause|initialization failed")
_POLL_S, _STOP_S, _MAX_CAUSE = 0.5, 20, 600


def run_side(
    name: str,
    job: EngineJob,
    switches: Mapping[str, str],
    folder: Path,
    progress: Callable[[float, str], None],
    record: Mapping[str, str] | None = None,
) -> Measurement:
    """`switches` are the only ones of the plugin's variables that the engine sees. Its log stays in `folder`."""
    log, output = folder / f"{name}.log", folder / f"{name}.json"
    output.unlink(missing_ok=True)
    environment = {variable: value for variable, value in os.environ.items() if variable not in _SWITCHES}
    # A folder such as `kernels` where the user stands must not hide a package of the engine's.
    environment |= {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1", **switches}
    arguments = DRIVERS[job.engine], json.dumps(asdict(job)), str(output), json.dumps(record)
    command = [sys.executable, "-m", "kernelpick.engines.comparison.child", *arguments]
    with log.open("wb") as stream:
        child = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=stream, stderr=stream, start_new_session=True
        )
    try:
        while child.returncode is None:
            found = _read(output)
            if found.fraction == 1 or found.error:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_STOP_S)
                break
            progress(found.fraction, f"{name}: {found.doing}")
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_S)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # Its workers too, which hold the GPU's memory.
        child.communicate()

    found = _read(output)
    if found.fraction < 1:
        cause = found.error if found.bad_input else logged_cause(log) or found.error
        cause = " ".join((cause or f"its process ended with status {child.returncode}").split())[:_MAX_CAUSE]
        found.error = f"the {name} engine failed while {found.doing}: {cause.rstrip('.')}. Its log is {log}"
    if not found.complete:
        raise (InputError if found.bad_input else KernelpickError)(found.error)
    return found


def _read(output: Path) -> Measurement:
    return Measurement(**json.loads(output.read_bytes())) if output.exists() else Measurement()


def logged_cause(log: Path) -> str | None:
    errors = _LOGGED_ERROR.findall(log.read_text(encoding="utf-8", errors="replace"))
    return next((error for error in reversed(errors) if not _SECONDHAND.search(error)), None)
