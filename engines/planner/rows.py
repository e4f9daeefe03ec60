"""Accounting for every row of a list of shapes, and reading its cells."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from kernelpick.core.errors import InputError, show
from kernelpick.engines.planner.draft import Draft, ModelCall

_WHOLE = re.compile(r"\+?([0-9]{1,12})(?:[.,]00?)?")
# A size is whole, so 1.024 can only be a thousand and more. 1.000 may be one.
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?![.,]000$)([.,'\s])[0-9]{3}(?:\1[0-9]{3}){0,2}")
_EXPONENT = re.compile(r"[1-9](?:[.,]([0-9]{1,15}))?[eE]\+?([0-9]{1,2})")
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class BadRowError(InputError):
    """The row cannot be read. Any other `InputError` about a row means that no op takes it."""


@dataclass
class RowCounts:
    """What became of one file's rows. `left_out` has the lines for each outcome and reason."""

    path: str
    format: str
    planned: int = 0
    duplicate: int = 0
    left_out: dict[tuple[str, str], list[int]] = field(default_factory=dict)

    def count(self, outcome: str) -> int:
        return sum(len(lines) for (kind, _), lines in self.left_out.items() if kind == outcome)

    def to_dict(self) -> dict[str, Any]:
        counts = {"planned": self.planned, "duplicate": self.duplicate}
        counts |= {outcome: self.count(outcome) for outcome in ("skipped", "rejected")}
        reasons = [{"outcome": kind, "reason": why, "lines": lines} for (kind, why), lines in self.left_out.items()]
        return {"path": self.path, "format": self.format, "rows": sum(counts.values()), **counts, "left_out": reasons}

    def take(self, line: int, read: Callable[[], tuple[int, list[ModelCall]]], draft: Draft, max_tokens: int) -> None:
        """`read` gives the row's token count and its calls. They are planned all or none."""
        try:
            tokens, calls = read()
            families = [draft.families.get(draft.key(call)) for call in calls]
            if tokens > max_tokens:
                raise InputError(f"over {max_tokens} tokens (--max-tokens)")
        except InputError as error:
            outcome = "rejected" if isinstance(error, BadRowError) else "skipped"
            self.left_out.setdefault((outcome, str(error)), []).append(line)
            return
        new = [call for call, family in zip(calls, families, strict=True) if not family or tokens not in family.calls]
        for call in new:
            draft.add(call, [tokens])
        self.planned += bool(new)
        self.duplicate += not new


class Cells:
    """A getter's `default` is for a column that the file lacks. An empty cell is always an error."""

    def __init__(self, cells: Mapping[str, str]) -> None:
        self._cells = cells

    def __contains__(self, column: str) -> bool:
        return column in self._cells

    def word(self, column: str, default: str = "") -> str:
        """In lower case, and without Python's prefix, as in `torch.`."""
        if not (text := self._cells.get(column, default)):
            raise BadRowError(f"{column} is empty; fill it in")
        if not (name := re.fullmatch(r"(?:[a-z]+\.)?(\w{1,40})", text.lower())):
            raise BadRowError(f"{column} must be a name, got {show(text)}")
        return name[1]

    def size(self, column: str) -> int:
        text = self._cells[column]
        if not (size := _size(text)):
            raise BadRowError(f"{column} must be a whole number from 1, in plain digits; got {show(text)}")
        return size

    def flag(self, column: str, default: bool = False) -> bool:
        text = self._cells.get(column, str(default))
        if (truth := _TRUTH.get(text.lower().removesuffix(".0"))) is None:
            raise BadRowError(f"{column} must be True or False, got {show(text)}")
        return truth


def _size(text: str) -> int:
    """Zero for text that is no size."""
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    if _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    # A spreadsheet's 3.28E+04 has lost digits, and its 3.2768E+04 has not.
    if (parts := _EXPONENT.fullmatch(text)) and int(parts[2]) <= len(parts[1] or ""):
        size = Decimal(text.replace(",", "."))
        return int(size) if size == int(size) else 0
    return 0
