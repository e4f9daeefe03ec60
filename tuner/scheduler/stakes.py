"""Each family's time at stake: its calls' weights times what they take now."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence

from kernelpick.tuner.campaign.plan import FamilyPlan
from kernelpick.tuner.executors.process import OutOfTime
from kernelpick.tuner.family.bench import Bench
from kernelpick.tuner.family.ledger import Ledger

Times = Mapping[int, float | None]


class ScratchLedger(Ledger):
    """Stores nothing. It is for timings on a device that may not be the one to tune the family."""

    def _write(self, write: Callable[..., None], *arguments: object) -> None:
        pass


def time_incumbents(benches: Sequence[Bench], deadline: float) -> list[Times]:
    """For each bench, the incumbent's time at each size, as far as the deadline allows."""
    incumbents = [(bench, tokens, bench.incumbent(tokens)) for bench in benches for tokens in bench.sizes]
    incumbents.sort(key=lambda each: each[1])  # So that one family's largest sizes do not take all the time.
    for bench, tokens, candidate in incumbents:
        if candidate not in bench.ledger.timed[tokens]:
            bench.build(candidate, [tokens])
    with contextlib.suppress(OutOfTime):
        for bench, tokens, candidate in incumbents:
            bench.deadline = deadline
            bench.measure(candidate, [tokens])
    times: dict[Bench, dict[int, float | None]] = {bench: {} for bench in benches}
    for bench, tokens, candidate in incumbents:
        times[bench][tokens] = bench.ledger.latencies_us(tokens).get(candidate)
    return list(times.values())


def stakes(plans: Sequence[FamilyPlan], times: Sequence[Times]) -> list[float]:
    """An unknown time counts as the mean of the known ones."""
    known = [us for own in times for us in own.values() if us] or [1.0]
    mean_us = sum(known) / len(known)
    return [
        sum(weight * (own.get(tokens) or mean_us) for tokens, weight in plan.weights.items())
        for plan, own in zip(plans, times, strict=True)
    ]
