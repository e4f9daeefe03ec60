"""What changed between two snapshots, range by range, and what each change gains."""

from __future__ import annotations

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from kernelpick.core.errors import InputError
from kernelpick.core.lookup.answers import winner_at
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.trial import Trial
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.text import plural
from kernelpick.core.values import Candidate, Values, content_hash, spell

# A rule such as `tokens % 16 == 0` changes the default at every step, and a list of those would help nobody.
_MAX_PIECES = 8
# A subject's promotions, each with the results that were stored with it, oldest first.
History = Sequence[tuple[Promotion, Mapping[str, Any]]]


@dataclass(frozen=True, slots=True)
class Side:
    """What one snapshot answers in a range.

    `role` is `winner` for the subject's own, and `borrowed` for one of another size, device or toolchain.
    """

    candidate: Candidate
    source: str
    role: Literal["winner", "borrowed", "default", "forced"]

    def __str__(self) -> str:
        return str(self.candidate) if self.role == "winner" else f"{self.role} {self.candidate}"

    def to_dict(self) -> dict[str, Any]:
        config = dict(self.candidate.config)
        return {"variant": self.candidate.variant, "config": config, "source": self.source, "role": self.role}


@dataclass(frozen=True, slots=True)
class Gain:
    """Both sides' times at one size, on the subject's target and toolchain. `paired` ones were timed interleaved."""

    tokens: int
    old_us: float
    new_us: float
    paired: bool = False

    @property
    def speedup(self) -> float:
        return self.old_us / self.new_us

    def to_dict(self) -> dict[str, Any]:
        times = {"old_us": self.old_us, "new_us": self.new_us}
        return {"tokens": self.tokens, **times, "speedup": round(self.speedup, 4), "paired": self.paired}


@dataclass(frozen=True, slots=True)
class Change:
    """A side is None where that snapshot has no answer."""

    subject: Subject
    low: int
    high: int
    old: Side | None
    new: Side | None
    gains: Sequence[Gain]

    def to_dict(self) -> dict[str, Any]:
        return {
            "op": self.subject.op,
            "family": dict(self.subject.family),
            "target": self.subject.target.name,
            "toolchain": dict(self.subject.toolchain),
            "low": self.low,
            "high": self.high,
            "old": self.old.to_dict() if self.old else None,
            "new": self.new.to_dict() if self.new else None,
            "gains": [gain.to_dict() for gain in self.gains],
        }


@dataclass(frozen=True, slots=True)
class Diff:
    """`notes` says in words what differs besides the candidates: ops, bars and timings."""

    old: str
    new: str
    changes: Sequence[Change]
    notes: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        return {"old": self.old, "new": self.new, "changes": [c.to_dict() for c in self.changes], "notes": self.notes}


def describe(subject: Subject) -> str:
    toolchain = f" with {spell(subject.toolchain, ',')}" if subject.toolchain else ""
    return f"{subject.op} {spell(subject.family)} on {subject.target}{toolchain}"


def diff(
    old: Snapshot,
    new: Snapshot,
    trials: Callable[[Subject], Sequence[Trial]] = lambda subject: (),
    promotions: Callable[[Subject], History] = lambda subject: (),
    most_families: int | None = None,
) -> Diff:
    """`trials` and `promotions` are a store's methods of those names. Without them, only two winners give a gain."""
    before, after = ({p.subject: p for p in reversed(snapshot.promotions)} for snapshot in (old, new))
    changes: list[Change] = []
    notes = list(_op_notes(old, new))
    notes += (f"new: {override}" for override in new.overrides if override not in old.overrides)
    notes += (f"lifted: {override}" for override in old.overrides if override not in new.overrides)
    imported = {name for snapshot in (old, new) for name, spec in snapshot.ops.items() if not spec.tunes}
    # An import brings thousands of ranges. A family that only one side has is counted, not listed.
    one_sided = {s for s in before.keys() ^ after.keys() if s.op in imported}
    counts = Counter((s.op, "gains" if s in after else "loses") for s in one_sided)
    notes += (
        f"op {op} {verb} the entries of {plural(count, 'family', 'families')}"
        for (op, verb), count in sorted(counts.items())
    )
    changed = sorted(
        {s for s in before.keys() | after.keys() if before.get(s) != after.get(s)} - one_sided, key=describe
    )
    if most_families is not None and len(changed) > most_families:
        notes.append(f"{len(changed):,} families differ, and the first {most_families} are shown")
    for subject in changed[:most_families]:
        was = _View(
            old, old.ops.get(subject.op) or new.ops.get(subject.op), before.get(subject, Promotion(subject, ()))
        )
        now = _View(new, new.ops.get(subject.op) or old.ops.get(subject.op), after.get(subject, Promotion(subject, ())))
        timings = _Timings((), ()) if subject.op in imported else _Timings(trials(subject), promotions(subject))
        found = list(_changes(was, now, timings))
        changes += found
        bars = set(was.promotion.barred), set(now.promotion.barred)
        notes += sorted(f"{describe(subject)}: {c} is now barred" for c, _ in bars[1] - bars[0])
        notes += sorted(f"{describe(subject)}: {c} is no longer barred" for c, _ in bars[0] - bars[1])
        timed = ([replace(winner, source="") for winner in view.promotion.winners] for view in (was, now))
        if not found and operator.ne(*timed):
            notes.append(f"{describe(subject)}: the same winners, with other timings")
    if old.digest != new.digest and not (changes or notes):
        notes.append("only the order of preference among promotions, or the record of compiled defaults, differs")
    return Diff(old.digest, new.digest, changes, notes)


def _op_notes(old: Snapshot, new: Snapshot) -> Iterator[str]:
    for name in sorted({*old.ops, *new.ops}):
        was, now = old.ops.get(name), new.ops.get(name)
        if was is None or now is None:
            yield f"op {name} {'is new' if now else 'has gone'}"
        elif content_hash(was.to_dict()) != content_hash(now.to_dict()):
            kept = {
                v.name
                for a, b in ((was, now), (now, was))
                for v in a.variants.values()
                if b.is_current(v.name, v.source)
            }
            edited = ", ".join(sorted({*was.variants, *now.variants} - kept))
            yield f"op {name} has another description" + (f"; these variants differ: {edited}" if edited else "")


@dataclass(frozen=True)
class _View:
    """One subject in one snapshot."""

    snapshot: Snapshot
    spec: OpSpec | None
    promotion: Promotion
    _sides: dict[int, Side | None] = field(default_factory=dict)

    def winner(self, tokens: int) -> Winner | None:
        return winner_at(self.promotion, tokens)

    def winner_us(self, tokens: int) -> float | None:
        winner, side = self.winner(tokens), self.side(tokens)
        return winner.latency_us.get(tokens) if winner and side and side.role == "winner" else None

    def side(self, tokens: int) -> Side | None:
        if tokens not in self._sides:
            self._sides[tokens] = self._side(tokens)
        return self._sides[tokens]

    def _side(self, tokens: int) -> Side | None:
        subject = self.promotion.subject
        is_overruled = any(each.reaches(subject.op, subject.family, subject.target) for each in self.snapshot.overrides)
        if not is_overruled and (winner := self.winner(tokens)):
            return Side(winner.candidate, "" if self.spec and not self.spec.tunes else winner.source, "winner")
        if self.spec is None:
            return None
        try:
            choice = lookup(self.snapshot, self.spec, subject.target, self._shape(tokens), subject.toolchain)
        except InputError:  # The family does not fit this description of the op.
            return None
        candidate, source = Candidate(choice.variant, Values(choice.config)), self.spec.variants[choice.variant].source
        if (winner := self.winner(tokens)) and winner.candidate == candidate:
            return Side(candidate, winner.source if self.spec.tunes else "", "winner")
        is_forced = choice.match != "default" and choice.evidence == "none"
        return Side(
            candidate, source, "forced" if is_forced else "default" if choice.match == "default" else "borrowed"
        )

    def is_renamed(self, theirs: Side | None, ours: Side | None) -> bool:
        """Whether the two differ only in that theirs has the hash that an earlier release gave to the same source."""
        if not (self.spec and theirs and ours and (theirs.candidate, theirs.role) == (ours.candidate, ours.role)):
            return False
        return all(self.spec.is_current(side.candidate.variant, side.source) for side in (theirs, ours))

    def baseline(self, tokens: int) -> Candidate | None:
        return self.spec.baseline_at(self._shape(tokens), self.promotion.subject.target) if self.spec else None

    def _shape(self, tokens: int) -> dict[str, Any]:
        return {**self.promotion.subject.family, "tokens": tokens}


def _changes(was: _View, now: _View, timings: _Timings) -> Iterator[Change]:
    winners = [*was.promotion.winners, *now.promotion.winners]
    tuned = sorted({tokens for winner in winners for tokens in winner.latency_us})
    starts = sorted({*tuned, *(w.low for w in winners), *(w.high + 1 for w in winners)})

    def sides(tokens: int) -> tuple[Side | None, Side | None]:
        return was.side(tokens), now.side(tokens)

    ranges: list[tuple[int, int, tuple[Side | None, Side | None]]] = []
    for start, end in itertools.pairwise(starts):
        if was.winner(start) or now.winner(start):
            for low, high in _pieces(start, end - 1, sides):
                both = sides(low)
                extends = ranges and ranges[-1][1:] == (low - 1, both)
                ranges.append((ranges.pop()[0] if extends else low, high, both))
    for low, high, (old, new) in ranges:
        if old != new and not (was.is_renamed(new, old) or now.is_renamed(old, new)):
            gains = [timings.gain(was, now, tokens) for tokens in tuned if low <= tokens <= high]
            yield Change(now.promotion.subject, low, high, old, new, [gain for gain in gains if gain])


def _pieces(low: int, high: int, answer: Callable[[int], object]) -> Iterator[tuple[int, int]]:
    """Cuts a range where the answer changes, as it may on a side that has no winner there."""
    for _ in range(_MAX_PIECES):
        if (first := answer(low)) == answer(high):
            break
        same, other = low, high
        while other - same > 1:
            middle = (same + other) // 2
            same, other = (middle, other) if answer(middle) == first else (same, middle)
        yield low, same
        low = other
    yield low, high


def _is_time(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < 1e15


class _Timings:
    """What the database knows of one subject, beyond its winners' latencies."""

    def __init__(self, trials: Sequence[Trial], history: History) -> None:
        # By size, then by final or, for quick timings, by the timing mode: modes are never compared.
        self._groups: dict[int, dict[tuple[str, str], dict[tuple[Candidate, str], float]]] = defaultdict(dict)
        for trial in trials:
            if trial.status == "ok" and trial.latency_us and _is_time(trial.latency_us):
                group = self._groups[trial.tokens].setdefault((trial.heat, trial.timing), {})
                group[trial.candidate, trial.source] = trial.latency_us
        self._history = history

    def gain(self, was: _View, now: _View, tokens: int) -> Gain | None:
        """From the best evidence: one final, else what each promotion recorded, else the search's quick timings."""
        old, new = was.side(tokens), now.side(tokens)
        # Imported times were taken on unknown machines and stacks, so their ratio is no gain.
        if old is None or new is None or (now.spec and not now.spec.tunes):
            return None
        keys = (old.candidate, old.source), (new.candidate, new.source)
        timed = [
            Gain(tokens, group[keys[0]], group[keys[1]], paired=bool(heat))
            for (heat, _), group in reversed(self._groups[tokens].items())
            if group.keys() >= set(keys)
        ]
        old_us = was.winner_us(tokens) or self._baseline_us(was, old, now, tokens)
        new_us = now.winner_us(tokens) or self._baseline_us(now, new, was, tokens)
        recorded = [Gain(tokens, old_us, new_us)] if old_us and new_us else []
        return next(iter([*(gain for gain in timed if gain.paired), *recorded, *timed]), None)

    def _baseline_us(self, view: _View, side: Side, rival: _View, tokens: int) -> float | None:
        """If the side is PyTorch, its time in the run that promoted the rival."""
        if not (self._history and side.candidate == view.baseline(tokens) and rival.winner_us(tokens)):
            return None
        sizes = next((own.get("sizes") for each, own in reversed(self._history) if each == rival.promotion), None)
        for size in sizes if isinstance(sizes, list) else ():
            if isinstance(size, Mapping) and size.get("tokens") == tokens and _is_time(size.get("torch_us")):
                return float(size["torch_us"])
        return None
