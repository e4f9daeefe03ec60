"""Which free row to measure next."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from scipy import special

from kernelpick.tuner.search.space import Space, SpaceRow
from kernelpick.tuner.search.surrogate import process
from kernelpick.tuner.search.surrogate.features import Array, Features

Hint = Mapping[SpaceRow, float | None]

# Results to wait for before trusting the model. With hints it starts out knowing something.
_OPENING, _HINTED_OPENING = 6, 4
# A smooth model underrates what it has not seen, as the optimum is often a narrow peak. Hints know of such peaks.
_DOUBT = 2.0
_HINT_WEIGHT = 3.0
_HINT_POINTS = 200
# Results gather where it is fast, so a row far from all of them is expected to be slower than their average.
_UNSEEN = 1.0
# Sizes that are not powers of two are expected to be slower still, by so little that a few results overturn it.
_ODD = 0.5
# These bound a proposal's time: the results and pending rows in the model, and its pairs of them with candidates.
_MAX_RESULTS, _MAX_PENDING, _MAX_PAIRS = 256, 64, 1_000_000
_LEADERS = 4


class Ranker:
    """Ranks by expected improvement. `hints` are times for the same rows elsewhere, the most relevant first."""

    def __init__(self, space: Space, seed: int, hints: Sequence[Hint]) -> None:
        self._space = space
        self._draw = np.random.default_rng(seed)
        self._features = Features(space.axes)
        self._hints = [_Expectation(hint, self._features) for hint in map(self._usable, hints) if any(hint.values())]
        self._plain, self._oddness = self._features.of([])
        self._points, self._promise = self._plain, np.zeros(0)
        self._lay_out()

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
        self._lay_out()
        is_free = np.ones(len(self._points), bool)
        is_free[[*taken, *results, *pending]] = False
        free, pending = np.flatnonzero(is_free), list(pending[-_MAX_PENDING:])
        # Results that are all alike, such as all failures, have no order to learn from.
        if len(results) < (_HINTED_OPENING if self._hints else _OPENING) or len(set(results.values())) == 1:
            return self._opening([*results, *pending], free)
        scores = process.merit(np.array(list(results.values())))
        kept = _telling(scores, _MAX_RESULTS)
        known, scores = np.array(list(results))[kept], scores[kept]
        prior = _UNSEEN + _ODD * self._oddness
        posterior = process.Posterior(
            self._points[[*known, *pending]], scores - prior[known], process.slow_noise(scores)
        )
        free = self._shortlist(free, known[:_LEADERS], _MAX_PAIRS // (len(known) + len(pending)))
        places = np.concatenate([free, np.array(pending, int)])
        mean, variance = posterior.mean_and_variance(self._points[places])
        mean = mean + prior[places]
        spread = (1 if self._hints else _DOUBT) * posterior.scale * np.sqrt(variance)
        margin = (mean[len(free) :].min(initial=scores[0]) - mean) / spread
        improvement = spread * (margin * special.ndtr(margin) + np.exp(-0.5 * margin**2) / np.sqrt(2 * np.pi))
        return int(free[np.argmax(improvement[: len(free)])])

    def _shortlist(self, free: Array, leaders: Array, count: int) -> Array:
        """Half are the rows nearest the leaders. The rest are drawn anew each time, so that any row may come up."""
        if len(free) <= count:
            return free
        nearness = process.covariance(self._points[leaders], self._points).max(0)[free]
        near, far = np.split(free[np.argpartition(-nearness, count // 2)], [count // 2])
        return np.concatenate([near, self._draw.choice(far, count - len(near), replace=False)])

    def _opening(self, chosen: list[int], free: Array) -> int:
        """Before there is enough to learn from: the hints' favourites in turn with rows unlike any chosen so far."""
        if self._hints and len(chosen) % 2 == 0:
            return int(free[np.argmin(self._promise[free])])
        some, variance = self._draw.choice(free, 8), np.ones(8)
        if chosen := chosen[-_MAX_RESULTS:]:
            posterior = process.Posterior(self._points[chosen], np.zeros(len(chosen)))
            _, variance = posterior.mean_and_variance(self._points[some])
        # Sizes that are powers of two come first: they fill whole warps and cache lines.
        return int(some[np.argmax(variance - self._oddness[some])])

    def _lay_out(self) -> None:
        """A point for each row that has none yet. What the hints expect of the row is one more column."""
        if not (rows := self._space.rows[len(self._plain) :]):
            return
        points, oddness = self._features.of(rows)
        self._points = self._plain = np.concatenate([self._plain, points])
        self._oddness = np.concatenate([self._oddness, oddness])
        if self._hints:
            expected = [hint.scores(rows, points) for hint in self._hints]
            promise = np.average(expected, axis=0, weights=[0.5**place for place in range(len(expected))])
            self._promise = np.concatenate([self._promise, promise])
            # The root spreads out the best ranks, which are the ones to tell apart.
            column = _HINT_WEIGHT * np.sqrt(special.ndtr(process.normal_scores(self._promise)))
            self._points = np.column_stack([self._plain, column.astype(np.float32)])


class _Expectation:
    """A hint's score for any row: its own where it has one, and a prediction elsewhere."""

    def __init__(self, hint: Hint, features: Features) -> None:
        rows = list(hint)
        scores = process.normal_scores(np.array([us or np.inf for us in hint.values()]))
        # A short list holds only winners, so anything that it leaves out is taken to be worse.
        scores -= max(0.0, 2.0 - len(rows) / 8)
        self._own = dict(zip(rows, scores.tolist(), strict=True))
        kept = _telling(scores, _HINT_POINTS)
        self._posterior = process.Posterior(features.of([rows[place] for place in kept])[0], scores[kept])

    def scores(self, rows: Sequence[SpaceRow], points: Array) -> Array:
        scores = np.array([self._own.get(row, np.nan) for row in rows])
        if (missing := np.isnan(scores)).any():
            scores[missing] = self._posterior.mean(points[missing])
        return scores


def _telling(scores: Array, count: int) -> Array:
    """The places of at most `count` scores, best first: half are the best, and half an even spread of the rest."""
    order = np.argsort(scores, kind="stable")
    if len(order) <= count:
        return order
    return order[np.r_[: count // 2, np.linspace(count // 2, len(order) - 1, count - count // 2).astype(int)]]
