"""A Gaussian process over a fixed pool of points, with a Matern 3/2 kernel."""

from __future__ import annotations

import numpy as np
from scipy import linalg, special

from kernelpick.tuner.surrogate.features import Array

NOISE = 0.01
# One length for all columns: fitting one for each to a few dozen results costs time and finds nothing faster.
# It is long beside the unit range of a parameter, so that trends carry across the space.
LENGTH = 3.0
# The extra noise of the slowest result. Spills and failures are cliffs, and a close fit to them bends the rest.
_SLOW_NOISE = 0.3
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
    logs = np.minimum(logs, np.quantile(logs[np.isfinite(logs)], 0.75))
    scores: Array = (1 - _LOG_SHARE) * normal_scores(times) + _LOG_SHARE * (logs - logs.mean()) / (logs.std() + 1e-9)
    return scores


def covariance(a: Array, b: Array) -> Array:
    # In place, since these matrices are as long as the pool.
    squares = a @ b.T
    squares *= -2
    squares += (a * a).sum(1)[:, None]
    squares += (b * b).sum(1)[None, :]
    np.maximum(squares, 0, out=squares)
    squares *= 3 / LENGTH**2
    distances = np.sqrt(squares, out=squares)
    result: Array = np.exp(-distances)
    distances += 1
    result *= distances
    return result


def predict(known: Array, scores: Array, points: Array) -> Array:
    """The posterior mean at `points`, for one use."""
    gram = covariance(known.astype(float), known.astype(float)) + NOISE * np.eye(len(known))
    weights = linalg.solve(gram, scores, assume_a="pos").astype(np.float32)
    # In parts that fit the CPU's cache.
    return np.concatenate(
        [covariance(part, known) @ weights for part in np.array_split(points, len(points) // 512 + 1)]
    )


class Posterior:
    """The belief about every point of a pool. Choosing one more point costs one pass over the pool, not a new solve."""

    def __init__(self, pool: Array) -> None:
        self.pool = pool
        self.chosen: list[int] = []
        self.variance = np.ones(len(pool), np.float32)
        self._gram = np.zeros((0, 0))
        self._factor = np.zeros((0, 0))
        self._projected = np.zeros((0, len(pool)), np.float32)

    def choose(self, indices: list[int]) -> None:
        old, new = len(self.chosen), len(self.chosen) + len(indices)
        if new > len(self._projected):
            self._projected = np.concatenate(
                [self._projected[:old], np.empty((new + 32 - old, len(self.pool)), np.float32)]
            )
        self.chosen += indices
        points = self.pool[self.chosen].astype(float)
        across = covariance(points, points[old:])
        self._gram = np.block([[self._gram, across[:old]], [across.T]])
        link = linalg.solve_triangular(self._factor, across[:old], lower=True).T if old else across[:0].T
        corner = np.linalg.cholesky(across[old:] + NOISE * np.eye(len(indices)) - link @ link.T)
        self._factor = np.block([[self._factor, np.zeros((old, len(indices)))], [link, corner]])
        residual = covariance(self.pool[indices], self.pool)
        if old:
            residual -= link.astype(np.float32) @ self._projected[:old]
        rows = np.matmul(np.linalg.inv(corner).astype(np.float32), residual, out=self._projected[old:new])
        self.variance -= np.einsum("ij,ij->j", rows, rows)

    def mean(self, scores: Array) -> tuple[Array, float]:
        """The mean at every point, and the signal's scale. A score of NaN is one still being measured."""
        # Such a point moves no mean, but it leaves no doubt near it, which is what spreads out a batch.
        known = np.flatnonzero(~np.isnan(scores))
        gram = self._gram[np.ix_(known, known)] + np.diag(NOISE + _SLOW_NOISE * special.ndtr(scores[known]) ** 2)
        weights = linalg.cho_solve(linalg.cho_factor(gram), scores[known])
        # The factor times the projections is the covariance with the pool, so that need not be kept as well.
        mean = (weights @ self._factor[known]).astype(np.float32) @ self._projected[: len(scores)]
        return mean, float(np.sqrt(weights @ scores[known] / len(known)))
