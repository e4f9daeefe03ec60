"""Shape fields, and the checking of shapes against them."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelpick.core.errors import InputError, show, unknown
from kernelpick.core.values import Value, Values

MAX_SIZE = 2**40
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,30}")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Field:
    """A named size or attribute of an op's shape.

    With `choices` it is one of those strings; with a boolean `default` it is a flag; else it is a size.
    A field without a default must be given. `per_family` makes it one that the tuner chooses, once for a family:
    it lists the values worth trying, best first, each with a rule for the targets that it suits.
    """

    name: str
    default: Value | None = None
    choices: Sequence[str] = ()
    minimum: int = 1
    per_family: Sequence[tuple[Value, str]] = ()

    @property
    def kind(self) -> str:
        return "choice" if self.choices else "flag" if isinstance(self.default, bool) else "size"

    @property
    def valid(self) -> str:
        """The valid values, in words."""
        if self.kind == "size":
            return f"a whole number from {self.minimum} to {MAX_SIZE}"
        return "true or false" if self.kind == "flag" else f"one of {', '.join(self.choices)}"

    def check(self, value: Any) -> Value:
        if self.kind == "size":
            with contextlib.suppress(TypeError):  # Arrays and tensors have `__index__`, whatever they hold.
                if not isinstance(value, bool) and self.minimum <= (size := operator.index(value)) <= MAX_SIZE:
                    return size
        elif isinstance(value, bool) if self.kind == "flag" else isinstance(value, str) and value in self.choices:
            return value  # type: ignore[no-any-return]
        raise InputError(f"{self.name} must be {self.valid}, got {show(value)}")

    def may_equal(self, value: Value) -> bool:
        if self.kind == "size":
            return isinstance(value, int) and self.minimum <= value <= MAX_SIZE
        return value in (self.choices or (False, True))

    def from_text(self, text: str) -> Value:
        """The value that a command line or a URL spells. Text that spells none is left for `check` to refuse."""
        if self.kind == "size":
            return int(text) if _WHOLE_NUMBER.fullmatch(text.strip()) else text
        return _TRUTH.get(text.strip().lower(), text) if self.kind == "flag" else text


TOKENS = Field("tokens", minimum=0)


def family_of(shape: Mapping[str, Any]) -> Values:
    return Values({name: value for name, value in shape.items() if name != "tokens"})


def bucket_of(size: int, ends: Sequence[int]) -> int:
    """The first of `ends` that is no less than `size`, else the last."""
    return next((end for end in ends if end >= size), ends[-1])


def check_fields(op: str, fields: Sequence[Field], given: Mapping[str, Any], partial: bool = False) -> Values:
    """`given` with every value checked, and unless it is `partial` with the defaults filled in."""
    names = [field.name for field in fields]
    for name in given:
        if name not in names:
            raise InputError(unknown(f"{op} field", name, names))
    values = {}
    for field in fields:
        if field.name not in given and partial:
            continue
        if field.name not in given and field.default is None:
            raise InputError(f"{op} needs the field {field.name}, {field.valid}")
        values[field.name] = field.check(given.get(field.name, field.default))
    return Values(values)
