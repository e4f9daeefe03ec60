"""How a large snapshot is cut into parts, so that a change to one family is a change to one small part.

Each family has a place, a 32-bit hash. A part holds the places that begin with its prefix of bits. A prefix that has
more than `MAX_PLACES` is cut in two, so the cuts follow from the content alone.
"""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MAX_PLACES = 128
_BITS = 32


def place_of(op: str, family: Mapping[str, Any]) -> int:
    """Only sizes count, since families that differ in a flag or a name may lend each other entries.

    Databases store places, so a change here needs a migration.
    """
    sizes = sorted((name, value) for name, value in family.items() if type(value) is int and value > 1)
    return int.from_bytes(hashlib.sha256(repr((op, sizes)).encode()).digest()[: _BITS // 8])


def span_of(prefix: str) -> tuple[int, int]:
    """Its first and last place."""
    return int(prefix.ljust(_BITS, "0"), 2), int(prefix.ljust(_BITS, "1"), 2)


def within(places: Sequence[int], prefix: str) -> Sequence[int]:
    """`places` are sorted."""
    first, last = span_of(prefix)
    return places[bisect.bisect_left(places, first) : bisect.bisect_right(places, last)]


def cut(places: Sequence[int], prefix: str = "") -> list[str]:
    """The prefixes for these sorted and distinct places, in order."""
    if len(places) <= MAX_PLACES:
        return [prefix]
    return [each for half in (f"{prefix}0", f"{prefix}1") for each in cut(within(places, half), half)]


def prefix_at(prefixes: Sequence[str], place: int) -> str:
    return prefixes[bisect.bisect_right(prefixes, f"{place:0{_BITS}b}") - 1]


def part_name(arch: str, prefix: str) -> str:
    return f"{arch}/{prefix}" if prefix else arch


def arch_of(part: str) -> str:
    return part.partition("/")[0]


def prefixes_of(parts: Iterable[str]) -> list[str]:
    return sorted({part.partition("/")[2] for part in parts} - {""}) or [""]
