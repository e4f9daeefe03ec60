"""Immutable named values: what configs, shapes and toolchains are made of."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

Value = int | bool | str


class Values(dict[str, Any]):
    """A dict that is hashable and cannot be altered. `dict(values)` gives a copy that can."""

    __slots__ = ("_hash",)
    _hash: int

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("this mapping is shared and cannot be altered; copy it with dict(...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        try:
            return self._hash
        except AttributeError:
            self._hash = hash(frozenset(self.items()))
            return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Values, (dict(self),)


@dataclass(frozen=True, slots=True)
class Candidate:
    """A variant with a config."""

    variant: str
    config: Values

    def __str__(self) -> str:
        return f"{self.variant}({spell(self.config)})"


def spell(values: Mapping[str, object], separator: str = " ") -> str:
    """`name=value` pairs, as the command line takes them."""
    return separator.join(
        f"{name}={str(value).lower() if isinstance(value, bool) else value}" for name, value in sorted(values.items())
    )


def canonical_json(document: object) -> str:
    """One spelling for equal documents, so that they can be hashed and compared as text."""
    return json.dumps(document, sort_keys=True, separators=(",", ":"), allow_nan=False)


def content_hash(document: object) -> str:
    return hashlib.sha256(canonical_json(document).encode()).hexdigest()
