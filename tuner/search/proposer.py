"""Proposals for one size, by Optuna's ask and tell."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

import optuna

from kernelpick.tuner.campaign.definition import SamplerName
from kernelpick.tuner.search.space import Space, SpaceRow
from kernelpick.tuner.search.surrogate import Hint, SurrogateSampler

optuna.logging.set_verbosity(optuna.logging.WARNING)


class Proposer:
    """Never proposes a row twice, nor one outside the space, nor one that it was told of.

    Optuna's own samplers know neither the rules nor what was measured, so such a proposal is moved to the
    nearest row that is free. `grid` takes the rows in order.
    """

    def __init__(self, space: Space, sampler: SamplerName, seed: int, hints: Sequence[Hint] = ()) -> None:
        self.space = space
        self._taken: set[SpaceRow] = set()
        self._asked: dict[SpaceRow, optuna.Trial] = {}
        self._draw = random.Random(seed)
        self._order = None
        if sampler in ("grid", "random"):
            self._order = iter(space.rows if sampler == "grid" else self._draw.sample(space.rows, len(space.rows)))
        ours = sampler == "surrogate"
        self._study = optuna.create_study(
            sampler=SurrogateSampler(space, self._taken, seed, hints) if ours else optuna.samplers.TPESampler(seed=seed)
        )

    @property
    def remaining(self) -> int:
        return len(self.space.rows) - len(self._taken)

    def is_free(self, row: SpaceRow) -> bool:
        return row not in self._taken

    def ask(self) -> SpaceRow | None:
        if not self.remaining:
            return None
        if self._order and (planned := next((row for row in self._order if row not in self._taken), None)):
            self._study.enqueue_trial(self._params(planned))
        trial = self._study.ask(self.space.distributions)
        row = tuple(trial.params[name] for name in self.space.axes)
        if row in self._taken or not self.space.include(row):
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
            row = self._nearest_free(row)
        else:
            self._asked[row] = trial
        self._taken.add(row)
        return row

    def reserve(self, row: SpaceRow) -> None:
        """Notes a row that is being measured for another reason."""
        if self.space.include(row):
            self._taken.add(row)

    def tell(self, row: SpaceRow, latency: float | None) -> None:
        """None is a failure, which counts as slower than anything."""
        value = math.inf if latency is None else latency
        if trial := self._asked.pop(row, None):
            self._study.tell(trial, value)
        elif self.space.include(row):
            self._taken.add(row)
            self._study.add_trial(
                optuna.create_trial(params=self._params(row), distributions=self.space.distributions, value=value)
            )

    def _params(self, row: SpaceRow) -> dict[str, object]:
        return dict(zip(self.space.axes, row, strict=True))

    def _nearest_free(self, wanted: SpaceRow) -> SpaceRow:
        gaps = [
            {value: abs(place - values.index(goal)) / len(values) for place, value in enumerate(values)}
            for goal, values in zip(wanted, self.space.axes.values(), strict=True)
        ]
        free = (row for row in self.space.rows if row not in self._taken)
        return min(free, key=lambda row: (sum(map(dict.__getitem__, gaps, row)), self._draw.random()))
