"""A stored promotion's winners: checked when the snapshot is read, and made into objects when they are first used.

An engine asks for a few hundred families at most. Making objects for all the others would take most of a large
snapshot's load time and memory.
"""

from __future__ import annotations

import marshal
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kernelpick.core.errors import InputError, show
from kernelpick.core.hardware.target import Target
from kernelpick.core.snapshot.winners import Promotion, Winner
from kernelpick.core.values import Candidate

_EVIDENCE = ("measured", "imported")


class PackedWinners(Sequence[Winner]):
    """`rows` are a document's `[low, high, candidate's number, evidence, [[tokens, latency], ...]]`.

    `table` has the candidates that they number, each with its source hash.
    """

    __slots__ = ("_bytes", "_numbers", "_table", "_winners")

    def __init__(self, op: object, rows: list[Any], table: Sequence[tuple[Candidate, str]]) -> None:
        numbers, last = [], 0
        for low, high, number, evidence, latencies in rows:
            if not last < low <= high or evidence not in _EVIDENCE:
                raise InputError(f"{show(op)} has a bad winner at tokens {show(low)} to {show(high)}")
            for tokens, us in latencies:
                int(tokens), float(us)  # What cannot be unpacked later must fail now.
            table[number]
            numbers.append(number)
            last = high
        self._bytes, self._numbers, self._table = marshal.dumps(rows), tuple(numbers), table
        self._winners: list[Winner] | None = None

    def _unpacked(self) -> list[Winner]:
        if self._winners is None:
            self._winners = [
                Winner(low, high, candidate, source, {int(n): float(us) for n, us in latencies}, evidence)
                for low, high, number, evidence, latencies in marshal.loads(self._bytes)
                for candidate, source in [self._table[number]]
            ]
        return self._winners

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return self._unpacked()[index]

    def __iter__(self) -> Iterator[Winner]:
        return iter(self._unpacked())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, PackedWinners) and self._bytes == other._bytes:
            return candidates_of(self) == candidates_of(other)
        return isinstance(other, list | PackedWinners) and self._unpacked() == list(other)

    def __repr__(self) -> str:
        return repr(self._unpacked())


def candidates_of(winners: Sequence[Winner]) -> list[tuple[Candidate, str]]:
    """Each with its source hash. It unpacks nothing."""
    if type(winners) is PackedWinners:
        return [winners._table[number] for number in winners._numbers]
    return [(winner.candidate, winner.source) for winner in winners]


def winning(promotions: Iterable[Promotion]) -> set[tuple[Target, Candidate]]:
    """Each candidate that wins anywhere, with its target. It unpacks nothing."""
    found: set[tuple[Target, Candidate]] = set()
    # Most promotions share a few objects, and identity is far quicker to hash than content.
    groups: dict[tuple[int, int], tuple[Target, PackedWinners, set[int]]] = {}
    for promotion in promotions:
        target, winners = promotion.subject.target, promotion.winners
        if type(winners) is not PackedWinners:
            found.update((target, winner.candidate) for winner in winners)
        elif group := groups.get(key := (id(target), id(winners._table))):
            group[2].update(winners._numbers)
        else:
            groups[key] = target, winners, set(winners._numbers)
    return found | {(target, one._table[number][0]) for target, one, numbers in groups.values() for number in numbers}
