"""The ranker as an Optuna sampler."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import threadpoolctl
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from kernelpick.tuner.search.space import Space, SpaceRow
from kernelpick.tuner.search.surrogate.ranker import Hint, Ranker

_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)
_GROW_EVERY = 8


def _one_thread() -> Any:
    """The matrices are small, and the other cores are compiling."""
    return _thread_pools().limit(limits=1, user_api="blas")


class SurrogateSampler(BaseSampler):
    """Proposes whole rows of `space`, never one that is in the study or in `taken`.

    Running trials count as chosen, so asking many times before telling gives a varied batch.
    """

    def __init__(self, space: Space, taken: Collection[SpaceRow], seed: int, hints: Sequence[Hint] = ()) -> None:
        self._space, self._taken = space, taken
        with _one_thread():
            self._ranker = Ranker(space, seed, hints)
        self._places: dict[int, int] = {}
        self._grown_at = 0

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._space.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        results, pending = {}, []
        for other in study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.RUNNING)):
            if other.number != trial.number:
                if other.number not in self._places:
                    self._places[other.number] = self._space.index[
                        tuple(other.params[name] for name in self._space.axes)
                    ]
                if other.state == TrialState.RUNNING:
                    pending.append(self._places[other.number])
                else:
                    results[self._places[other.number]] = math.inf if other.value is None else other.value
        if not self._space.is_whole and len(results) >= self._grown_at + _GROW_EVERY:
            self._grown_at = len(results)
            for place in sorted(results, key=results.__getitem__)[:4]:
                self._space.grow_around(self._space.rows[place])
        with _one_thread():
            place = self._ranker.next_row(results, pending, [self._space.index[row] for row in self._taken])
        return dict(zip(self._space.axes, self._space.rows[place], strict=True))

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is not a parameter of this sampler's space")
