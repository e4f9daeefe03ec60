"""Each family's time at stake: its calls' weights times what they take now."""

from __future__ import annotations

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kernelpick.tuner.campaign.plan import FamilyPlan
from kernelpick.tuner.effort import EFFORT
from kernelpick.tuner.executors.process import OutOfTime
from kernelpick.tuner.family.bench import Bench
from kernelpick.tuner.family.ledger import Ledger
from kernelpick.tuner.promotion.report import FamilyResult

Times = Mapping[int, float]


class ScratchLedger(Ledger):
    """Stores nothing. It is for timings on a device that may not be the one to tune the family."""

    def _write(self, write: Callable[..., None], *arguments: object) -> None:
        pass


def time_holders(benches: Sequence[Bench], allowed_s: float) -> list[Times]:
    """For each bench of one device, the holder's time at its least, middle and greatest size, as time allows.

    A recorded launch starts from the greatest, which its program could afford, and where most is at stake.
    """
    ends = [
        (bench, sorted(bench.sizes, reverse=bool(bench.plan.spec.launch))[(len(bench.sizes) - 1) * half // 2])
        for half in range(3)
        for bench in benches
        if bench.sizes
    ]
    holders = [(bench, tokens, bench.holder(tokens)) for bench, tokens in dict.fromkeys(ends)]
    for bench, tokens, candidate in holders:
        bench.deadline = bench.now() + allowed_s
        if candidate not in bench.ledger.timed[tokens]:
            bench.build(candidate, [tokens])
    times: dict[Bench, dict[int, float]] = {bench: {} for bench in benches}
    for bench, tokens, candidate in holders:
        with contextlib.suppress(OutOfTime):
            bench.measure(candidate, [tokens])
        if latency_us := bench.ledger.latencies_us(tokens).get(candidate):
            times[bench][tokens] = latency_us
    return list(times.values())


def stakes(plans: Sequence[FamilyPlan], times: Sequence[Times]) -> list[float]:
    """A time lies between those of its family that are known. With none, it counts as the mean of the others'."""
    known = [us for own in times for us in own.values()] or [1.0]
    found = []
    for plan, own in zip(plans, times, strict=True):
        sizes, latencies_us = zip(*sorted(own.items() or [(1, sum(known) / len(known))]), strict=True)
        found.append(float(np.interp(list(plan.weights), sizes, latencies_us) @ list(plan.weights.values())))
    return found


def expected_savings(plans: Sequence[FamilyPlan], results: Mapping[int, FamilyResult]) -> list[float]:
    """What scales each stake. A recorded kernel's families are expected to save as much as its tuned ones did.

    Or one kernel at its floor, with a family for each of its engine's configs, would take most of a budget.
    """
    saved: dict[str, list[float]] = defaultdict(list)
    for index, result in results.items():
        weights = plans[index].weights
        tuned = [(weights[s.tokens] * s.latency_us, s.speedup) for s in result.sizes if s.latency_us and s.speedup]
        if tuned:
            saved[result.op].append(1 - sum(us for us, _ in tuned) / sum(us * speedup for us, speedup in tuned))
    return [
        max(EFFORT.least_saving, statistics.fmean(saved[plan.spec.name] or [EFFORT.untried_saving]))
        if plan.spec.launch
        else 1
        for plan in plans
    ]
