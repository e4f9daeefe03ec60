"""A Gaussian process over a fixed pool of points, with a Matern 3/2 kernel."""

from __future__ import annotations

import numpy as np
from scipy import linalg, special

from kernelpick.tuner.surrogate.features import Array

NOISE = 0.01
LENGTH = 2.0
# How far a fit may move a log length scale from `LENGTH` before the data must argue for it.
PRIOR_SPREAD = 0.5
_FIT_STEPS = 12


def normal_scores(times: Array) -> Array:
    """Ranks as quantiles of a normal distribution. Times span decades and failures have none, but ranks always work."""
    ordered = np.sort(times)
    ranks = (np.searchsorted(ordered, times, "left") + np.searchsorted(ordered, times, "right")) / 2
    scores: Array = special.ndtri(ranks / len(times))
    return scores


def _distances(a: Array, b: Array) -> Array:
    """sqrt(3) times the distance between each pair."""
    squares = a @ b.T
    squares *= -2
    squares += (a * a).sum(1)[:, None]
    squares += (b * b).sum(1)[None, :]
    np.maximum(squares, 0, out=squares)
    squares *= 3
    return np.sqrt(squares, out=squares)


def covariance(a: Array, b: Array) -> Array:
    distances = _distances(a, b)
    result: Array = np.exp(-distances)
    distances += 1
    result *= distances
    return result


def fit_lengths(points: Array, groups: Array, scores: Array) -> Array:
    """A length scale for each column: the most probable, given the scores and a prior that all matter equally."""
    points, count = points.astype(float), groups.max(initial=-1) + 1
    shift, velocity = np.zeros(count), np.zeros(count)
    for step in range(_FIT_STEPS):
        scaled = points / (LENGTH * np.exp(shift))[groups]
        distances = _distances(scaled, scaled)
        decay = np.exp(-distances)
        inverse = np.linalg.inv((1 + distances) * decay + NOISE * np.eye(len(points)))
        weights = inverse @ scores
        # The signal's variance is set to its own best value, so that it does not pull on the lengths.
        variance = max(scores @ weights / len(points), 1e-9)
        pull = 1.5 * (np.outer(weights, weights) / variance - inverse) * decay
        by_column = 2 * ((scaled * scaled).T @ pull.sum(1) - (scaled * (pull @ scaled)).sum(0))
        gradient = np.bincount(groups, by_column, count) - shift / PRIOR_SPREAD**2
        velocity = 0.5 * velocity + np.clip(gradient, -1, 1)
        shift += 0.2 * velocity * (1 - step / _FIT_STEPS)
    lengths: Array = (LENGTH * np.exp(shift))[groups]
    return lengths


def predict(known: Array, scores: Array, points: Array) -> Array:
    """The posterior mean at `points`, for one use. All points are already divided by their lengths."""
    gram = covariance(known.astype(float), known.astype(float)) + NOISE * np.eye(len(known))
    mean: Array = covariance(points, known) @ linalg.solve(gram, scores, assume_a="pos").astype(np.float32)
    return mean


class Posterior:
    """The belief about every point of a pool. Choosing one more point costs one pass over the pool, not a new solve."""

    def __init__(self, pool: Array) -> None:
        self.pool = pool
        self.chosen: list[int] = []
        self.variance = np.ones(len(pool), np.float32)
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
        link = linalg.solve_triangular(self._factor, across[:old], lower=True).T if old else across[:0].T
        corner = np.linalg.cholesky(across[old:] + NOISE * np.eye(len(indices)) - link @ link.T)
        self._factor = np.block([[self._factor, np.zeros((old, len(indices)))], [link, corner]])
        residual = covariance(self.pool[indices], self.pool)
        if old:
            residual -= link.astype(np.float32) @ self._projected[:old]
        rows = np.matmul(np.linalg.inv(corner).astype(np.float32), residual, out=self._projected[old:new])
        self.variance -= np.einsum("ij,ij->j", rows, rows)

    def mean(self, scores: Array) -> tuple[Array, float]:
        """The mean at every point, and the signal's scale. A chosen point whose score is NaN is still being measured."""
        known = ~np.isnan(scores)
        if not known.all():
            # It counts as scoring what is expected of it, which moves no mean and leaves no doubt near it.
            points = self.pool[self.chosen]
            scores = np.where(known, scores, predict(points[known], scores[known], points))
        whitened = linalg.solve_triangular(self._factor, scores, lower=True)
        return whitened.astype(np.float32) @ self._projected[: len(scores)], float(
            np.sqrt(whitened @ whitened / known.sum())
        )
