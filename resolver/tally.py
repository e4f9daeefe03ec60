"""Counting lookups. A lookup only adds one to a counter; whoever reports does all the rest."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernelpick.core.usage.counts import MAX_COUNT, MAX_REPORTED, Usage
from kernelpick.core.values import Values

MAX_STEP_SIZES = 4096
_MAX_FAMILIES = 512


class Question(NamedTuple):
    op: str
    target: str
    toolchain: Values
    shape: Values

    def at(self, tokens: int) -> Question:
        return self._replace(shape=Values(self.shape, tokens=tokens))


class Counter:
    __slots__ = ("hit", "n", "question")

    def __init__(self, question: Question, hit: bool) -> None:
        self.question, self.hit, self.n = question, hit, 0


class Tally:
    """Counters belong to an owner with a bounded cache, and go when it starts afresh. So memory is bounded too."""

    def __init__(self) -> None:
        self.steps: dict[int, int] = {}
        self._owned: dict[str, list[Counter]] = {}
        self._retired: deque[list[Counter]] = deque(maxlen=2)
        self._families: dict[Question, None] = {}
        self._unsent: dict[tuple[Question, bool], int] = {}

    def add(self, owner: str, counter: Counter) -> None:
        self._owned.setdefault(owner, []).append(counter)
        if len(self._families) < _MAX_FAMILIES:
            self._families[counter.question.at(0)] = None

    def retire(self, owner: str) -> None:
        if counters := self._owned.pop(owner, None):
            self._retired.append(counters)

    def forget(self) -> None:
        """In a forked child: what was counted so far is the parent's to report."""
        for _ in self._drain():
            pass
        self.steps, self._unsent = {}, {}

    def report(self, is_hit: Callable[[Question], bool], send: Callable[[list[Usage]], object]) -> None:
        """Sends the largest counts. If `send` raises, they are kept for the next time, as are steps that do not fit."""
        counts, self._unsent = self._unsent, {}
        steps, families = self.steps, list(self._families)
        commonest = heapq.nlargest(MAX_REPORTED // max(1, len(families)), list(steps), key=steps.__getitem__)
        taken = {tokens: steps.pop(tokens) for tokens in commonest}
        stepped = ((family.at(tokens), n) for tokens, n in taken.items() for family in families)
        for key, n in (*self._drain(), *(((question, is_hit(question)), n) for question, n in stepped)):
            counts[key] = min(counts.get(key, 0) + n, MAX_COUNT)
        kept = heapq.nlargest(MAX_REPORTED, counts, key=lambda key: (counts[key], not key[1]))
        self._unsent = {key: counts[key] for key in kept}
        if kept:
            send([Usage(*question, n * hit, n * (not hit)) for (question, hit), n in self._unsent.items()])
        self._unsent = {}

    def _drain(self) -> Iterator[tuple[tuple[Question, bool], int]]:
        groups = list(self._owned.values())
        while self._retired:
            groups.append(self._retired.popleft())
        for counter in (counter for group in groups for counter in group):
            if n := counter.n:
                counter.n -= n
                yield (counter.question, counter.hit), n
