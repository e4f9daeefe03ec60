"""Checks on the form of a JSON document. The store does without pydantic, which its extra does not bring."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from kernelpick.core.errors import show
from kernelpick.core.validation import path_of

# Returns the value, converted where need be, or raises `Misfit`.
Check = Callable[[Any], Any]


class Misfit(Exception):
    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.place: list[int | str] = []

    def __str__(self) -> str:
        return f"{path_of(self.place) or 'it'} {self.problem}"


def _at(place: int | str, check: Check, value: Any) -> Any:
    try:
        return check(value)
    except Misfit as misfit:
        misfit.place.insert(0, place if isinstance(place, int) or place.isprintable() else ascii(place))
        raise


def such_that(wanted: str, holds: Callable[[Any], object]) -> Check:
    def check(value: Any) -> Any:
        if not holds(value):
            raise Misfit(f"must be {wanted}, got {show(value)}")
        return value

    return check


def whole(low: int, high: int) -> Check:
    return such_that(f"a whole number from {low} to {high}", lambda v: type(v) is int and low <= v <= high)


def one_of(*choices: str) -> Check:
    return such_that(f"one of {', '.join(choices)}", lambda v: v in choices)


def matching(wanted: str, pattern: str) -> Check:
    form = re.compile(pattern, re.ASCII)
    return such_that(wanted, lambda v: isinstance(v, str) and form.fullmatch(v))


def optional(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


_list = such_that("a list", lambda v: isinstance(v, list))
_mapping = such_that("an object", lambda v: isinstance(v, dict))
flag = such_that("true or false", lambda v: isinstance(v, bool))
text = such_that("text", lambda v: isinstance(v, str))
label = such_that(
    "printable text of at most 200 characters", lambda v: isinstance(v, str) and len(v) <= 200 and v.isprintable()
)
number = such_that("a number", lambda v: type(v) is float or (type(v) is int and abs(v) < 2**63))


def moment(value: Any) -> datetime:
    try:
        if (parsed := datetime.fromisoformat(value)).tzinfo and 1970 <= parsed.year <= 9000:
            return parsed.astimezone(UTC)
    except (TypeError, ValueError):
        pass
    raise Misfit(f"must be a time such as 2026-01-31T12:00:00+00:00, got {show(value)}")


def list_of(check: Check) -> Check:
    return lambda value: [_at(index, check, item) for index, item in enumerate(_list(value))]


def pair(first: Check, second: Check) -> Check:
    two = such_that("a pair", lambda v: isinstance(v, list) and len(v) == 2)
    return lambda value: [_at(0, first, two(value)[0]), _at(1, second, value[1])]


def mapping_of(check: Check) -> Check:
    return lambda value: {_at(key, label, key): _at(key, check, item) for key, item in _mapping(value).items()}


def record(**fields: Check) -> Check:
    """An object with just these keys."""

    def check(value: Any) -> dict[str, Any]:
        if _mapping(value).keys() != fields.keys():
            if strange := sorted(value.keys() - fields.keys()):
                raise Misfit(f"has the unknown key {show(strange[0])}")
            raise Misfit(f"lacks the key {min(fields.keys() - value.keys())!r}")
        return {key: _at(key, field, value[key]) for key, field in fields.items()}

    return check


def free_form(max_depth: int) -> Check:
    """An object that is only stored and shown."""

    def check(value: Any) -> Any:
        level = [_mapping(value)]
        for _ in range(max_depth):
            items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
            if not (level := [item for item in items if isinstance(item, dict | list)]):
                return value
        raise Misfit(f"is nested over {max_depth} deep")

    return check
