"""Which free row to measure next."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from scipy import special

from kernelpick.tuner.space import Row, Space
from kernelpick.tuner.surrogate import process
from kernelpick.tuner.surrogate.features import Array, Features

Hint = Mapping[Row, float | None]

# Results to wait for before trusting the model. With hints it starts out knowing something.
_OPENING, _HINTED_OPENING = 6, 4
# A smooth model underrates what it has not seen, as the optimum is often a narrow peak. Hints know of such peaks.
_DOUBT = 2.0
_HINT_WEIGHT = 3.0
_HINT_POINTS = 200


class Ranker:
    """Ranks by expected improvement. `hints` are times for the same rows elsewhere, the most relevant first."""

    def __init__(self, space: Space, seed: int, hints: Sequence[Hint]) -> None:
        self._space = space
        self._draw = np.random.default_rng(seed)
        self._features = Features(space.axes)
        self._hints = [hint for hint in map(self._usable, hints) if any(hint.values())]
        self._promise: Array | None = None
        self._posterior = process.Posterior(np.zeros((0, 0), np.float32))

    def _usable(self, hint: Hint) -> Hint:
        axes = [set(values) for values in self._space.axes.values()]
        usable = {
            row: us for row, us in hint.items() if row in self._space.index or all(map(set.__contains__, axes, row))
        }
        for row in sorted(usable, key=lambda row: usable[row] or np.inf)[:_HINT_POINTS]:
            self._space.include(row)
        return usable

    def next_row(self, results: Mapping[int, float], pending: Sequence[int], taken: Collection[int]) -> int:
        """All arguments are places in the space's rows. A failure's result is infinite."""
        if len(self._posterior.pool) != len(self._space.rows):
            self._posterior = process.Posterior(self._lay_out())
        posterior, chosen = self._posterior, set(self._posterior.chosen)
        if new := [place for place in (*results, *pending) if place not in chosen]:
            posterior.choose(new)
        free = np.ones(len(posterior.pool), bool)
        free[[*taken, *results, *pending]] = False
        # Results that are all alike, such as all failures, have no order to learn from.
        if len(results) < (_HINTED_OPENING if self._hints else _OPENING) or len(set(results.values())) == 1:
            return self._opening(posterior, free)
        scores = dict(zip(results, process.merit(np.array(list(results.values()))), strict=True))
        mean, scale = posterior.mean(np.array([scores.get(place, np.nan) for place in posterior.chosen]))
        spread = (1 if self._hints else _DOUBT) * scale * np.sqrt(np.maximum(posterior.variance, 1e-6))
        margin = (min(min(scores.values()), mean[pending].min(initial=np.inf)) - mean) / spread
        improvement = spread * (margin * special.ndtr(margin) + np.exp(-0.5 * margin**2) / np.sqrt(2 * np.pi))
        return int(np.argmax(np.where(free, improvement, -np.inf)))

    def _opening(self, posterior: process.Posterior, free: Array) -> int:
        """Before there is enough to learn from: the hints' favourites in turn with rows unlike any chosen so far."""
        if self._promise is not None and len(posterior.chosen) % 2 == 0:
            return int(np.argmin(np.where(free, self._promise, np.inf)))
        # Sizes that are powers of two come first: they fill whole warps and cache lines.
        some = self._draw.choice(np.flatnonzero(free), 8)
        unaligned = [self._features.unaligned(self._space.rows[place]) for place in some]
        return int(some[np.argmax(posterior.variance[some] - unaligned)])

    def _lay_out(self) -> Array:
        """A point for each row. What the hints expect of the row is one more column."""
        points = self._features.of(self._space.rows)
        if self._hints:
            expected = [self._expected_scores(hint, points) for hint in self._hints]
            self._promise = np.average(expected, axis=0, weights=[0.5**place for place in range(len(expected))])
            # The root spreads out the best ranks, which are the ones to tell apart.
            column = _HINT_WEIGHT * np.sqrt(special.ndtr(process.normal_scores(self._promise)))
            points = np.column_stack([points, column]).astype(np.float32)
        return points

    def _expected_scores(self, hint: Hint, points: Array) -> Array:
        """A hint's score for every row: its own where it has one, and a prediction elsewhere."""
        rows = list(hint)
        scores = process.normal_scores(np.array([hint[row] or np.inf for row in rows]))
        places = np.array([self._space.index.get(row, -1) for row in rows])
        expected = np.zeros(len(points))
        if (places >= 0).sum() < len(expected):
            order = np.argsort(scores, kind="stable")
            best, rest = order[: _HINT_POINTS // 2], order[_HINT_POINTS // 2 :]
            kept = np.concatenate([best, rest[:: len(rest) * 2 // _HINT_POINTS + 1]])
            # A short list holds only winners, so anything that it leaves out is taken to be worse.
            scores = scores - max(0.0, 2.0 - len(rows) / 8)
            known = self._features.of([rows[place] for place in kept])
            expected += process.predict(known, scores[kept], points)
        expected[places[places >= 0]] = scores[places >= 0]
        return expected
