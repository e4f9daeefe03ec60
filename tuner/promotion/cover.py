"""The fewest ranges and kernels that stay near the best at every size."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping

from kernelpick.core.values import Candidate
from kernelpick.tuner.effort import EFFORT
from kernelpick.tuner.family.judge import Claim

Claims = Mapping[int, Mapping[Candidate, Claim]]
_Path = tuple[float, tuple[Candidate, ...]]


def cover(claims: Claims, weights: Mapping[int, float], range_cost: float = EFFORT.range_cost) -> dict[int, Candidate]:
    """A pick at each size, for the least sum of weighted losses and of the costs of ranges and kernels.

    A size without a weight counts by how far apart its neighbours are.
    """
    sizes = sorted(claims)
    spans = zip(sizes, [*sizes[:1], *sizes], [*sizes[1:], *sizes[-1:]], strict=False)
    weighed = [(weights.get(size) or min(1.0, math.log2(above / below)), claims[size]) for size, below, above in spans]

    def cheapest(banned: Collection[Candidate]) -> _Path:
        # By the last range's candidate, and whether that range has a size that it earned.
        paths: dict[tuple[Candidate, bool], _Path] = {}
        closed: _Path = 0.0, ()
        for weight, own in weighed:
            before, paths = paths, {}
            for candidate, (loss, earns) in own.items():
                ways = [(had, before[candidate, had]) for had in (True, False) if (candidate, had) in before]
                for had, (cost, picks) in [*ways, (False, (closed[0] + range_cost, closed[1]))]:
                    key, cost = (candidate, had or earns), cost + weight * loss
                    if candidate not in banned and cost < paths.get(key, (math.inf,))[0]:
                        paths[key] = cost, (*picks, candidate)
            closed = min((path for (_, had), path in paths.items() if had), key=_cost, default=(math.inf, ()))
        return closed[0] + EFFORT.kernel_cost * len(set(closed[1])), closed[1]

    best, banned = cheapest(()), set[Candidate]()
    for candidate, _ in reversed(Counter(best[1]).most_common()):
        if _cost(without := cheapest({*banned, candidate})) < _cost(best):
            best, banned = without, {*banned, candidate}
    return dict(zip(sizes, best[1], strict=True))


def _cost(path: _Path) -> float:
    return path[0]
