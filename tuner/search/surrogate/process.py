"""A Gaussian process with a Matern 3/2 kernel."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import linalg, special

from kernelpick.tuner.search.surrogate.features import Array

NOISE = 0.01
# One length for all columns: fitting one for each to a few dozen results costs time and finds nothing faster.
# It is long beside the unit range of a parameter, so that trends carry across the space.
LENGTH = 2.5
# The extra noise of the slowest result. Spills and failures are cliffs, and a close fit to them bends the rest.
_SLOW_NOISE = 0.1
_LOG_SHARE = 0.3


def normal_scores(times: Array) -> Array:
    """Ranks as quantiles of a normal distribution. Times span decades and failures have none, but ranks always work."""
    ordered = np.sort(times)
    ranks = (np.searchsorted(ordered, times, "left") + np.searchsorted(ordered, times, "right")) / 2
    scores: Array = special.ndtri(ranks / len(times))
    return scores


def merit(times: Array) -> Array:
    """Mostly ranks, with some of the log time: ranks alone hide which steps are cliffs. Needs one finite time."""
    logs = np.log(times)
    logs = np.minimum(logs, np.quantile(logs[np.isfinite(logs)], 0.9))
    scores: Array = (1 - _LOG_SHARE) * normal_scores(times) + _LOG_SHARE * (logs - logs.mean()) / (logs.std() + 1e-9)
    return scores


def covariance(a: Array, b: Array) -> Array:
    # In place, since this is where a proposal's time goes.
    squares = a @ b.T
    squares *= -2
    squares += np.einsum("ij,ij->i", a, a)[:, None]
    squares += np.einsum("ij,ij->i", b, b)[None, :]
    # Rounding can leave a square just below zero.
    np.abs(squares, out=squares)
    squares *= 3 / LENGTH**2
    distances = np.sqrt(squares, out=squares)
    result: Array = np.exp(-distances)
    distances += 1
    result *= distances
    return result


def slow_noise(scores: Array) -> Array:
    noise: Array = _SLOW_NOISE * special.ndtr(scores) ** 2
    return noise


class Posterior:
    """The belief after `scores` at the first of the `known` points. The rest are still being measured.

    Those move no mean, but they leave no doubt near them, which is what spreads out a batch.
    """

    def __init__(self, known: Array, scores: Array, extra_noise: Array | float = 0.0) -> None:
        self._known, count = known, len(scores)
        self._gram = covariance(known.astype(float), known.astype(float)) + NOISE * np.eye(len(known))
        factor = linalg.cho_factor(self._gram[:count, :count] + extra_noise * np.eye(count))
        weights = linalg.cho_solve(factor, scores)
        self._weights = np.pad(weights, (0, len(known) - count)).astype(np.float32)
        self.scale = float(np.sqrt(weights @ scores / count))

    def mean(self, points: Array) -> Array:
        return np.concatenate([self._weights @ across for across in self._covariances(points)])

    def mean_and_variance(self, points: Array) -> tuple[Array, Array]:
        """The variance is a share of the prior's, which is `scale` squared."""
        inverse = linalg.lapack.dtrtri(np.linalg.cholesky(self._gram), lower=True)[0].astype(np.float32)
        means, explained = [], []
        for across in self._covariances(points):
            means.append(self._weights @ across)
            projected = inverse @ across
            explained.append(np.einsum("ij,ij->j", projected, projected))
        return np.concatenate(means), np.maximum(1 - np.concatenate(explained), 1e-6)

    def _covariances(self, points: Array) -> Iterator[Array]:
        """In parts that fit the CPU's cache."""
        step = max(2**16 // len(self._known), 1)
        return (covariance(self._known, points[start : start + step]) for start in range(0, len(points), step))
