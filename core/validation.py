"""Wording pydantic's validation errors. They arrive as plain mappings, so the base install needs no pydantic."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kernelpick.core.errors import show, unknown

ErrorDetails = Mapping[str, Any]
Place = Sequence[int | str]


def first_problem(problems: Iterable[ErrorDetails]) -> ErrorDetails:
    """A mistyped key is also reported as a missing one, and is the more useful to hear of."""
    return min(problems, key=lambda problem: problem["type"] != "extra_forbidden")


def path_of(place: Place) -> str:
    """As in `workloads[0].tokens`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part[:60]}" for part in place).lstrip(".")


def explain(problem: ErrorDetails, place: Place, keys: Iterable[str]) -> str:
    """`keys` are the valid ones in the mapping that `place` ends in."""
    where = path_of(place)
    if problem["type"] == "extra_forbidden":
        return f"{where}: {unknown('key', place[-1], keys)}"
    if problem["type"] == "missing":
        return f"{where} is missing; add it"
    return f"{where}: {problem['msg']}, got {show(problem['input'])}"
