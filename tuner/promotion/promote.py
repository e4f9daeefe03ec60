"""Storing a family's winners, in place of those that they were judged against."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import asdict

from kernelpick.core.snapshot.winners import Promotion, Winner
from kernelpick.core.values import Candidate
from kernelpick.store import Store
from kernelpick.tuner.effort import EFFORT
from kernelpick.tuner.executors.process import OutOfTime
from kernelpick.tuner.family.bench import Bench
from kernelpick.tuner.promotion.ranges import Ranges
from kernelpick.tuner.promotion.recorded import RecordedRanges
from kernelpick.tuner.promotion.report import FamilyResult, family_result
from kernelpick.tuner.promotion.tuned_sizes import TunedSizes


def settle_and_promote(bench: Bench, store: Store, refine_until: Callable[[], float]) -> FamilyResult:
    """If another campaign promotes meanwhile, judges again: against its winners, and with its trials and sizes."""
    with contextlib.suppress(OutOfTime):
        bench.withdraw_rivals()
    while True:
        spec = bench.plan.spec
        ranges = RecordedRanges(bench) if spec.launch else Ranges(bench) if spec.has_ranges else TunedSizes(bench)
        winners = ranges.settle(refine_until)
        bench.ledger.flush()
        if bench.ledger.is_rehearsal:
            return family_result(bench, ranges.finals.tuned, winners)
        if winners:
            bench.measure_floors()
        promotion = Promotion(bench.ledger.subject, _with_untouched(winners, bench), _barred(bench))
        result = family_result(bench, ranges.finals.tuned, promotion.winners)
        is_news = promotion != bench.previous and (promotion.winners or promotion.barred)
        if not is_news or store.promote(bench.ledger.campaign, promotion, asdict(result), replacing=bench.previous):
            return result
        bench.catch_up(store)
        bench.deadline = max(bench.deadline, bench.now() + EFFORT.grace_s)


def _barred(bench: Bench) -> list[tuple[Candidate, str]]:
    """Those that a lookup could give, and that were found unsafe."""
    spec = bench.plan.spec
    own = [p for p in bench.served.promotions_of(spec.name, bench.plan.family) if p.subject.target == bench.target]
    servable = [spec.variants[d.variant].complete(d.config, bench.target) for d in spec.defaults]
    servable += [c for p in own for c in (*(w.candidate for w in p.winners), *(c for c, _ in p.barred))]
    servable += [bench.holder(tokens) for tokens in bench.sizes]
    return sorted(((c, spec.variants[c.variant].source) for c in set(servable) if bench.ledger.is_unsafe(c)), key=str)


def _with_untouched(winners: Sequence[Winner], bench: Bench) -> list[Winner]:
    """The new winners, and the earlier ones' ranges wherever this run decided nothing."""
    kept = []
    for old in bench.previous.winners if bench.previous else ():
        has_failed = old.candidate in bench.ledger.failures and old.candidate != bench.incumbent
        if has_failed or old.candidate.variant not in bench.plan.spec.variants:
            continue
        low = old.low
        for start, end in [*((new.low, new.high) for new in winners), (old.high + 1, old.high + 1)]:
            high = min(start - 1, old.high)
            if low <= high:
                latencies = {tokens: us for tokens, us in old.latency_us.items() if low <= tokens <= high}
                if not bench.ledger.excluded_from(old.candidate, low, high):
                    kept.append(Winner(low, high, old.candidate, old.source, latencies, old.evidence))
            low = max(low, end + 1)
    return sorted([*winners, *kept], key=lambda winner: winner.low)
