"""Which parameters mattered, from a search's timings.

The log of each time is fitted as a sum, with one term for each parameter's value. A search tries good values
together, so a parameter's plain average would take credit for its companions.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from kernelpick.store.outcomes import Outcome

MIN_CANDIDATES = 12
_MAX_TIMINGS = 4000
_SWEEPS = 6


@dataclass(frozen=True)
class Importance:
    """`share` is of the variation that the parameters explain. `cost` is the worst value's time over the best's."""

    parameter: str
    share: float
    best: Any
    worst: Any
    cost: float


def importances(outcomes: Sequence[Outcome]) -> list[Importance]:
    """For the timings of one variant at one size; the greatest first. Empty where they are too few to tell."""
    if len({outcome.candidate for outcome in outcomes}) < MIN_CANDIDATES:
        return []
    outcomes = outcomes[:: -(len(outcomes) // -_MAX_TIMINGS)]
    names = sorted({name for outcome in outcomes for name in outcome.candidate.config})
    columns = {name: [outcome.candidate.config.get(name) for outcome in outcomes] for name in names}
    columns = {name: column for name, column in columns.items() if len(set(column)) > 1}
    residuals = [math.log(outcome.latency_us or 1) for outcome in outcomes]
    _absorb([None] * len(outcomes), residuals)
    effects: dict[str, dict[Hashable, float]] = {name: defaultdict(float) for name in columns}
    for _ in range(_SWEEPS):
        for name, column in columns.items():
            for value, mean in _absorb(column, residuals).items():
                effects[name][value] += mean
    variation = {name: sum(effects[name][value] ** 2 for value in column) for name, column in columns.items()}
    found = []
    for name, effect in effects.items():
        best, worst = min(effect, key=effect.__getitem__), max(effect, key=effect.__getitem__)
        share = variation[name] / (sum(variation.values()) or 1)
        found.append(Importance(name, share, best, worst, math.exp(effect[worst] - effect[best])))
    return sorted(found, key=lambda importance: -importance.share)


def _absorb(column: Sequence[Hashable], residuals: list[float]) -> dict[Hashable, float]:
    """Takes each value's mean out of the residuals, and gives those means."""
    groups: dict[Hashable, list[float]] = defaultdict(list)
    for value, residual in zip(column, residuals, strict=True):
        groups[value].append(residual)
    means = {value: sum(group) / len(group) for value, group in groups.items()}
    residuals[:] = (residual - means[value] for value, residual in zip(column, residuals, strict=True))
    return means
