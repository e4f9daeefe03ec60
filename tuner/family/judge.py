"""Who won a final. Samples pair up by round, so a drifting clock cancels out."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kernelpick.core.values import Candidate
from kernelpick.tuner.effort import EFFORT

Final = Mapping[Candidate, Sequence[float]]


class Claim(NamedTuple):
    """A candidate may take a size, at this `loss` to the best. A range needs a size that it has `earned`."""

    loss: float
    earned: bool


def lead(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """How much faster `ours` is, as a log ratio, and that figure's standard error. Outliers are trimmed (Yuen)."""
    gains = sorted(math.log(b / a) for a, b in zip(ours, theirs, strict=True))
    cut = int(EFFORT.trimmed * len(gains))
    kept = gains[cut : len(gains) - cut]
    if len(kept) < 2:
        return kept[0], math.inf
    clamped = [min(max(gain, kept[0]), kept[-1]) for gain in gains]
    error = statistics.stdev(clamped) * math.sqrt((len(gains) - 1) / (len(kept) * (len(kept) - 1)))
    return statistics.fmean(kept), error


def beats(ours: Sequence[float], theirs: Sequence[float], margin: float) -> bool:
    """Whether `ours` is faster by the margin even with the noise counted against it."""
    gain, error = lead(ours, theirs)
    return gain - EFFORT.standard_errors * error > math.log1p(margin)


def beats_in_all(finals: Sequence[Final], ours: Candidate, theirs: Candidate, margin: float) -> bool:
    return all(ours in final and beats(final[ours], final[theirs], margin) for final in finals)


def weight_of_gains(latency_us: float) -> float:
    return min(1.0, latency_us / EFFORT.least_us)


def claims(
    final: Final,
    standing: Sequence[Candidate],
    protected: Collection[Candidate] = (),
    incumbent: Candidate | None = None,
    is_tuned: bool = True,
    level_will_do: bool = False,
) -> dict[Candidate, Claim]:
    """Those that may take the size, fastest first. At least one has earned it.

    The first of `standing` holds the size. It has earned it, as has whoever beats it. No one may take it who is
    beaten by one of `protected`, or who does not beat the `incumbent`. With `level_will_do`, those that are within
    the margin of the incumbent take the size from it.
    """
    if incumbent and level_will_do:
        least = -math.log1p(EFFORT.margin)
        level = {c: own for c, own in final.items() if c != incumbent and lead(own, final[incumbent])[0] > least}
        final = level or {incumbent: final[incumbent]}
    elif incumbent:
        final = {c: own for c, own in final.items() if c == incumbent or beats(own, final[incumbent], EFFORT.margin)}
    pace = [statistics.geometric_mean(samples) for samples in zip(*final.values(), strict=True)]
    ranked = sorted(final, key=lambda candidate: (-lead(final[candidate], pace)[0], str(candidate)))
    weight = weight_of_gains(statistics.median(final[ranked[0]]))
    margin, slack = (EFFORT.margin, EFFORT.slack) if is_tuned else (EFFORT.probe_margin, EFFORT.probe_slack)

    def is_ahead(ours: Candidate, theirs: Candidate) -> bool:
        return beats(final[ours], final[theirs], margin / weight)

    holder = next((candidate for candidate in standing if candidate in final), None)
    ranked = [c for c in ranked if not any(is_ahead(p, c) for p in protected if p in final)] or ranked
    earned = [c for c in ranked if holder in (None, c) or is_ahead(c, holder or c)] or ranked[:1]
    losses = {c: weight * max(0.0, lead(final[ranked[0]], final[c])[0]) for c in ranked}
    return {
        # The holder wins an exact tie, so that a second run changes nothing.
        candidate: Claim(loss + 1e-6 * (candidate != holder), candidate in earned)
        for candidate, loss in losses.items()
        if loss <= math.log1p(slack) or candidate == earned[0]
    }
