"""Warm starts: what the database and the snapshot know of similar work, as hints for the sampler."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.winners import Subject
from kernelpick.core.values import Candidate
from kernelpick.store import Store
from kernelpick.tuner.campaign.plan import FamilyPlan
from kernelpick.tuner.search.listed import ListedSpace
from kernelpick.tuner.search.space import FamilySpace
from kernelpick.tuner.search.surrogate import Hint

MAX_HINTS = 3
_MAX_SUBJECTS = 4
_MIN_RESULTS = 8
# A list of winners says what is good and nothing of what is bad, so a table of trials from as near is worth more.
_WINNERS_ONLY = 2.0

_Times = Mapping[Candidate, float | None]


def distance(ours: Subject, theirs: Subject) -> float:
    """In doublings of a size. Another op, attribute or product counts as one, and another architecture as three."""
    if (ours.target.backend == "cpu") != (theirs.target.backend == "cpu"):
        return math.inf
    total = (
        0.25 * (ours.toolchain != theirs.toolchain)
        + (ours.op != theirs.op)
        + (ours.target != theirs.target)
        + 2 * (ours.target.arch != theirs.target.arch)
    )
    for name, value in ours.family.items():
        other = theirs.family.get(name, value)
        are_sizes = type(value) is type(other) is int and min(value, other) > 0
        total += abs(math.log2(value / other)) if are_sizes else value != other
    return total


def gather_hints(
    plan: FamilyPlan, subject: Subject, space: FamilySpace | ListedSpace, store: Store | None, served: Snapshot
) -> dict[int, list[Hint]]:
    """For each size, the nearest results elsewhere, nearest first, carried over to this target's parameters."""
    tables = [*(_trials(plan, subject, store) if store else ()), *_winners(plan, subject, served)]
    hints: dict[int, list[Hint]] = {}
    for tokens in plan.sizes:
        nearest: dict[object, tuple[float, _Times]] = {}
        for origin, gap, size, times in tables:
            gap += abs(math.log2(size / tokens))
            # This size's own results are told to the sampler as results.
            if (origin, size) != ((subject, "now"), tokens) and gap < nearest.get(origin, (math.inf,))[0]:
                nearest[origin] = gap, times
        hints[tokens] = [
            {
                space.row(plan.spec.variants[c.variant].complete(c.config, subject.target)): us
                for c, us in times.items()
                if c.variant in plan.variants
            }
            for _, times in sorted(nearest.values(), key=lambda entry: entry[0])[:MAX_HINTS]
        ]
    return hints


def _trials(plan: FamilyPlan, subject: Subject, store: Store) -> Iterator[tuple[object, float, int, _Times]]:
    gaps = {other: distance(subject, other) for other in store.subjects(subject.op)}
    for other in sorted((o for o in gaps if gaps[o] < math.inf), key=gaps.__getitem__)[:_MAX_SUBJECTS]:
        tables: dict[tuple[str, str, int], dict[Candidate, float | None]] = defaultdict(dict)
        for trial in store.trials(other):
            variant = plan.spec.variants.get(trial.candidate.variant)
            if variant and trial.stage != "final" and trial.status != "duplicate":
                age = "now" if trial.source == variant.source else "before an edit"
                tables[age, trial.timing, trial.tokens][trial.candidate] = trial.latency_us
        yield from (
            ((other, age), gaps[other], size, times)
            for (age, _, size), times in tables.items()
            if len(times) >= _MIN_RESULTS
        )


def _winners(plan: FamilyPlan, subject: Subject, served: Snapshot) -> Iterator[tuple[object, float, int, _Times]]:
    """Shipped and imported winners come without their trials. They all go into one ranking for each size.

    Another op's count where it runs the same kernels, as each engine's linear layer does.
    """
    own = {(v.name, v.code) for v in plan.spec.variants.values() if v.params}
    shared = {
        op: {v.name for v in spec.variants.values() if (v.name, v.code) in own} for op, spec in served.ops.items()
    }
    shared[subject.op] = set(plan.spec.variants)
    near = sorted(
        (distance(subject, p.subject), i) for i, p in enumerate(served.promotions) if shared.get(p.subject.op)
    )
    nearest = [(gap, served.promotions[i]) for gap, i in near[: 2 * _MAX_SUBJECTS] if gap < math.inf]
    winners = [(gap, w) for gap, p in nearest for w in p.winners if w.candidate.variant in shared[p.subject.op]]
    for size in sorted({winner.high for _, winner in winners}):
        ranked = sorted(winners, key=lambda e: e[0] + 2 * math.log2(max(e[1].low / size, size / e[1].high, 1)))
        best = dict.fromkeys(winner.candidate for _, winner in ranked[:6])
        yield (
            "winners",
            near[0][0] + _WINNERS_ONLY,
            size,
            {candidate: 1.0 + rank for rank, candidate in enumerate(best)},
        )
