"""Who won a heat. Samples pair up by round, so a drifting clock cancels out."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

from kernelpick.core.values import Candidate

ROUNDS = 25
MARGIN = 0.015
_STANDARD_ERRORS = 3
_TRIMMED = 0.2

Heat = Mapping[Candidate, Sequence[float]]


def lead(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """How much faster `ours` is, as a log ratio, and that figure's standard error. Outliers are trimmed (Yuen)."""
    gains = sorted(math.log(b / a) for a, b in zip(ours, theirs, strict=True))
    cut = int(_TRIMMED * len(gains))
    kept = gains[cut : len(gains) - cut]
    if len(kept) < 2:
        return kept[0], math.inf
    clamped = [min(max(gain, kept[0]), kept[-1]) for gain in gains]
    error = statistics.stdev(clamped) * math.sqrt((len(gains) - 1) / (len(kept) * (len(kept) - 1)))
    return statistics.fmean(kept), error


def beats(ours: Sequence[float], theirs: Sequence[float], margin: float = MARGIN) -> bool:
    """Whether `ours` is faster by the margin even with the noise counted against it."""
    gain, error = lead(ours, theirs)
    return gain - _STANDARD_ERRORS * error > math.log1p(margin)


def acceptable(heat: Heat, holder: Candidate | None, margin: float = MARGIN) -> list[Candidate]:
    """Who may take the size, fastest first: the holder unless beaten, else those that beat it and tie the best."""
    pace = [statistics.geometric_mean(samples) for samples in zip(*heat.values(), strict=True)]
    ranked = sorted(heat, key=lambda candidate: (-lead(heat[candidate], pace)[0], str(candidate)))
    if holder is not None and holder in heat:
        ranked = [candidate for candidate in ranked if beats(heat[candidate], heat[holder], margin)] or [holder]
    return [candidate for candidate in ranked if lead(heat[ranked[0]], heat[candidate])[0] <= math.log1p(margin)]
