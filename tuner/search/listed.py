"""The search space of listed variants. A kernel's name spells its tiles, so the sampler is given those as columns."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from kernelpick.core.values import Candidate, Value
from kernelpick.tuner.search.space import Space, SpaceRow, ordered

_NUMBER = re.compile(r"[0-9]{1,9}")
_WORD = "has "


def traits(candidate: Candidate) -> dict[str, Value]:
    """Its numbers, and the words and numbers in its texts: `t32x64` gives `t#x#` two."""
    found: dict[str, Value] = {}
    for name, value in candidate.config.items():
        if not isinstance(value, str):
            found[f"{candidate.variant} {name}"] = value
            continue
        seen: Counter[str] = Counter()
        for word in value.split("_"):
            seen[pattern := _NUMBER.sub("#", word)] += 1
            column = f"{candidate.variant} {name} {pattern} {seen[pattern]}"
            found[_WORD + column] = 1
            found |= {f"{column} {place}": int(number) for place, number in enumerate(_NUMBER.findall(word))}
    return found


class ListedSpace:
    """As `FamilySpace`, for the candidates that `lists` has at each size."""

    def __init__(self, lists: Mapping[int, Collection[Candidate]]) -> None:
        self._lists = lists
        known = {candidate: traits(candidate) for candidate in {c: None for own in lists.values() for c in own}}
        variants = Counter(candidate.variant for candidate in known)
        columns: dict[tuple[str, str], list[Value]] = defaultdict(list)
        for candidate, own in known.items():
            for column, value in own.items():
                columns[column, candidate.variant].append(value)
        self._columns = [
            (column, variant)
            for (column, variant), values in sorted(columns.items())
            if len(set(values)) > 1 or (column.startswith(_WORD) and len(values) < variants[variant])
        ]
        self._rows = {candidate: self._row(candidate, own) for candidate, own in known.items()}
        self._candidates = {row: candidate for candidate, row in self._rows.items()}
        names = ["variant", *(column for column, _ in self._columns)]
        self.axes: dict[str, list[Any]] = {
            name: ordered(row[place] for row in self._candidates) for place, name in enumerate(names)
        }

    def _row(self, candidate: Candidate, own: Mapping[str, Value]) -> SpaceRow:
        cells = (
            own.get(column, 0 if variant == candidate.variant and column.startswith(_WORD) else None)
            for column, variant in self._columns
        )
        return (candidate.variant, *cells)

    def at(self, tokens: int) -> Space:
        return Space(self.axes, dict.fromkeys(map(self.row, self._lists[tokens])))

    def row(self, candidate: Candidate) -> SpaceRow:
        return self._rows.get(candidate) or self._row(candidate, traits(candidate))

    def candidate(self, row: SpaceRow) -> Candidate:
        return self._candidates[row]
