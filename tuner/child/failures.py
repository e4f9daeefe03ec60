"""How a child words a failure."""

from __future__ import annotations

_MAX_DETAIL = 400


class DeviceSpoiled(Exception):
    """This process must not measure again. Its arguments are the candidate's status and the detail."""


def summarise(error: BaseException) -> str:
    """One line. Triton puts the reason last, after the kernel's source; torch puts it first, before advice."""
    while type(error).__name__ == "CompilationError" and error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    line = lines[-1] if type(error).__module__.startswith("triton") else lines[0]
    return f"{type(error).__name__}: {line}"[:_MAX_DETAIL].rstrip(": ")
