"""One family's turn: search, then settle and promote."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelpick.store import Store
from kernelpick.tuner.campaign.definition import Campaign
from kernelpick.tuner.effort import EFFORT
from kernelpick.tuner.executors.process import OutOfTime
from kernelpick.tuner.family.bench import Bench
from kernelpick.tuner.promotion.promote import settle_and_promote
from kernelpick.tuner.promotion.report import FamilyResult
from kernelpick.tuner.search.loop import FamilySearch

ChooseSizes = Callable[[Bench], Sequence[int]]


@dataclass(frozen=True)
class Slot:
    """A family aims to take `length_s`, and starts nothing after `most_s`. First calls count for neither.

    `end` is the budget's, on the wall clock. `search` may have begun compiling during the family before, as the
    next one's does at `after_search`.
    """

    length_s: float
    most_s: float
    end: float
    search: FamilySearch | None = None
    after_search: Callable[[], None] = lambda: None


def tune_family(
    bench: Bench, campaign: Campaign, store: Store, slot: Slot, sizes_to_search: ChooseSizes | None = None
) -> FamilyResult:
    """`sizes_to_search` may measure to decide."""
    start, spec = bench.now(), bench.plan.spec
    bench.catch_up(store)
    extra_s = EFFORT.most_extra * max(0, slot.end - bench.wall(start + slot.length_s)) if spec.launch else 0
    search_until = start + EFFORT.search_until * slot.length_s
    bench.deadline = start + min(EFFORT.trials_until * slot.length_s + extra_s, slot.most_s)
    # With nothing to propose, a search would only make each size's inputs once more than the finals do.
    if not bench.obstacle and (not spec.parts or any(spec.variants[name].params for name in bench.plan.variants)):
        with contextlib.suppress(OutOfTime):
            if sizes := sizes_to_search(bench) if sizes_to_search else bench.sizes:
                search = slot.search or FamilySearch(bench, campaign, store, sizes)
                if spec.listed and any(spec.variants[name].params for name in bench.plan.variants):
                    search.run(until=start + EFFORT.listed_until * slot.length_s)
                    search = FamilySearch(bench, campaign, store, sizes, rivals=True)
                search.run(search_until, extra_s)
    bench.builder.cancel()
    if not sizes_to_search:
        slot.after_search()
    bench.deadline = start + slot.most_s
    # The time that is kept for an op with parts includes its first calls.
    until = start + EFFORT.ranges_until * slot.length_s + min(extra_s, max(0, bench.now() - search_until))
    on_the_wall = bench.wall(until) if spec.parts else None
    return settle_and_promote(bench, store, lambda: min(slot.end, on_the_wall or bench.wall(until)))
