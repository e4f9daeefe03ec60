"""One family's turn: search, settle, promote."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict

from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.winners import Promotion, Winner
from kernelpick.store import Store
from kernelpick.tuner.campaign.definition import Campaign
from kernelpick.tuner.executors.process import OutOfTime
from kernelpick.tuner.family.bench import Bench
from kernelpick.tuner.promotion.ranges import Ranges
from kernelpick.tuner.promotion.report import FamilyResult, family_result
from kernelpick.tuner.search.hints import gather_hints
from kernelpick.tuner.search.loop import Search
from kernelpick.tuner.search.space import FamilySpace, warn_if_empty

# Of a family's time: the search may run to the first mark, and the probing between sizes to the second.
SEARCH_UNTIL = 0.6
PROBE_UNTIL = 0.92


def tune_family(
    bench: Bench,
    campaign: Campaign,
    store: Store,
    served: Snapshot,
    slot_s: float,
    hard_stop: float,
    sizes_to_search: Callable[[Bench], Sequence[int]] = lambda bench: bench.sizes,
) -> FamilyResult:
    """Aims to take at most `slot_s`, and starts nothing after `hard_stop`. `sizes_to_search` may measure to decide."""
    start = time.monotonic()
    space = FamilySpace(bench.plan, bench.target, campaign.seed)
    warn_if_empty(bench.plan, space, bench.target)
    hints = gather_hints(bench.plan, bench.ledger.subject, space, store, store.compose()) if campaign.warm_start else {}
    # A trial that is under way when the search ends may finish, but must leave time for the finals.
    bench.deadline = min(start + 0.85 * slot_s, hard_stop)
    with contextlib.suppress(OutOfTime):
        if sizes := sizes_to_search(bench):
            Search(bench, campaign, hints, space, sizes).run(until=start + SEARCH_UNTIL * slot_s)
    bench.builder.cancel()
    bench.deadline = hard_stop
    ranges = Ranges(bench)
    winners = ranges.settle(probe_until=start + PROBE_UNTIL * slot_s)
    bench.ledger.flush()

    own = [p for p in served.promotions_of(bench.plan.spec.name, bench.plan.family) if p.subject.target == bench.target]
    previous = store.promotion(bench.ledger.subject)
    winners = _with_untouched(winners, previous.winners if previous else (), bench)
    if winners:
        bench.measure_floors()
    result = family_result(bench, ranges.finals, winners)

    spec = bench.plan.spec
    servable = [spec.variants[d.variant].complete(d.config, bench.target) for d in spec.defaults]
    servable += [c for p in own for c in (*(w.candidate for w in p.winners), *(c for c, _ in p.barred))]
    servable += [bench.incumbent(tokens) for tokens in bench.plan.sizes]
    barred = [(c, spec.variants[c.variant].source) for c in dict.fromkeys(servable) if bench.ledger.is_unsafe(c)]
    promotion = Promotion(bench.ledger.subject, winners, sorted(barred, key=str))
    if (winners or barred) and promotion != previous:
        store.promote(bench.ledger.campaign, promotion, asdict(result))
    return result


def _with_untouched(winners: list[Winner], previous: Sequence[Winner], bench: Bench) -> list[Winner]:
    """The new winners, and the earlier ones' ranges wherever this run decided nothing."""
    kept = []
    for old in previous:
        variant = bench.plan.spec.variants.get(old.candidate.variant)
        if variant is None or old.candidate in bench.ledger.failures:
            continue
        low = old.low
        for start, end in [*((new.low, new.high) for new in winners), (old.high + 1, old.high + 1)]:
            high = min(start - 1, old.high)
            if low <= high:
                latencies = {tokens: us for tokens, us in old.latency_us.items() if low <= tokens <= high}
                kept.append(Winner(low, high, old.candidate, old.source, latencies, old.evidence))
            low = max(low, end + 1)
    return sorted([*winners, *kept], key=lambda winner: winner.low)
