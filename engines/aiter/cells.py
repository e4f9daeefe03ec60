"""The cells of AITER's tables, as AITER, pandas and spreadsheets spell them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from kernelpick.core.errors import InputError, show
from kernelpick.core.snapshot.imported.rows import CELL, NAME
from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.imported import ANY_ACTIVATION
from kernelpick.core.values import Value

# pandas writes 8.0 in a column that has gaps. 8.000 may as well be eight thousand.
_WHOLE = re.compile(r"([+-]?[0-9]{1,18})([.,]00?)?")
_DECIMAL = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]{0,30})?|[.,][0-9]{1,30})([eE][+-]?[0-9]{1,3})?%?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_PLACEHOLDERS = {"", "-", "nan", "inf", "-inf", "infinity", "na", "n/a", "#n/a", "null", "none"}


def whole(name: str, cell: str) -> int:
    if not (number := _WHOLE.fullmatch(cell)):
        raise InputError(f"{name} must be a whole number in plain digits, as in 1024, got {show(cell)}")
    return int(number[1])


def plain(name: str, cell: str) -> str:
    """Export writes it to a cell as it is, where a spreadsheet would run a formula."""
    if not CELL.fullmatch(cell):
        raise InputError(f"{name} must be one line of text that does not begin with =, +, - or @, got {show(cell)}")
    return cell


def unknown_value(name: str, cell: str) -> Value | None:
    """Of a column that no layout has. As text, pandas' 0.0 and a spreadsheet's FALSE would be true. None for a gap."""
    if number := _WHOLE.fullmatch(cell):
        return int(number[1])
    return {"true": True, "false": False, "nan": None, "": None}.get(cell.lower(), plain(name, cell))


def field_value(field: Field, cell: str) -> Value:
    if field.kind == "size":
        return field.check(whole(field.name, cell))
    if field.kind == "flag":
        return field.check(field.from_text(number[1] if (number := _WHOLE.fullmatch(cell)) else cell))
    prefix, lowered = field.choices[0].partition(".")[0] + ".", cell.lower()
    for choice in field.choices:
        if choice != ANY_ACTIVATION and choice.lower() in (lowered, prefix.lower() + lowered):
            return choice
    if not (lowered.startswith(prefix.lower()) and NAME.fullmatch(cell)):
        raise InputError(f"{field.name} must be spelt as in {field.choices[1]}, got {show(cell)}")
    return lowered if prefix.islower() else prefix + cell[len(prefix) :]


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that a file's numbers show to be its decimal one; None if they could be read either way."""
    numbers = [cell for cell in cells if _DECIMAL.fullmatch(cell)]
    if not any("," in cell for cell in numbers):
        return "."
    sure = {mark for mark in ".," for cell in numbers if mark in cell and not _GROUPED.fullmatch(cell)}
    return sure.pop() if len(sure) == 1 else None


def with_point(name: str, cell: str, mark: str | None) -> str:
    """A number with a decimal point, whatever the file's mark. Other text is left as it is."""
    if _DECIMAL.fullmatch(cell) and _GROUPED.fullmatch(cell) and (mark is None or mark not in cell):
        raise InputError(f"{name} is {show(cell)}, which may be decimals or thousands; save it without separators")
    return cell.replace(",", ".") if _DECIMAL.fullmatch(cell) else cell


def is_measurement(cell: str) -> bool:
    return cell.lower() in _PLACEHOLDERS or bool(_DECIMAL.fullmatch(cell))


def adds_up(first: str | None, second: str | None, total: str | None) -> bool:
    try:
        *parts, both = (float((cell or "").replace(",", ".")) for cell in (first, second, total))
    except ValueError:
        return False
    return both > 0 and math.isclose(sum(parts), both, rel_tol=0.01)


def time_us(name: str, cell: str) -> float | None:
    """None for a placeholder, as tuners leave for a kernel that they did not time."""
    if cell.lower() in _PLACEHOLDERS:
        return None
    if not _DECIMAL.fullmatch(cell) or cell.endswith("%"):
        raise InputError(f"{name} must be a plain number of microseconds, as in 1234.5, got {show(cell)}")
    return value if math.isfinite(value := float(cell)) and 0 < value < 1e15 else None
