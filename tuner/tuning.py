"""`tune`: wires the roles together and shares out the budget."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelpick.core.errors import KernelpickError
from kernelpick.core.settings import Settings
from kernelpick.core.winners import Promotion, Subject
from kernelpick.store import Store
from kernelpick.tuner.bench import Bench
from kernelpick.tuner.builder import Builder, core_count
from kernelpick.tuner.campaign import Campaign
from kernelpick.tuner.family import tune_family
from kernelpick.tuner.ledger import Ledger
from kernelpick.tuner.plan import FamilyPlan, plan_families
from kernelpick.tuner.process import OutOfTime
from kernelpick.tuner.report import FamilyResult, TuneReport, family_result
from kernelpick.tuner.runner import Runner
from kernelpick.tuner.search import shares

# Past the budget, the finals of what was already searched get this long, so that the search is not wasted.
GRACE_S = 3.0
# A family is not started with less, unless it is the last of the budget. Better a few tuned than all rushed.
_LEAST_SLOT_S = 5.0


@dataclass(frozen=True)
class Progress:
    family: str
    fraction: float
    trials: int
    failures: int


def tune(
    campaign: Campaign | str | os.PathLike[str],
    db: str | os.PathLike[str] | None = None,
    *,
    modules: Sequence[str] = (),
    devices: str | int | None = None,
    publish: bool = True,
    retry_failed: bool = False,
    progress: Callable[[Progress], None] | None = None,
) -> TuneReport:
    """Tunes a campaign, promotes its winners and publishes a snapshot. Calling it again resumes.

    Args:
        campaign: A `Campaign`, or its YAML file.
        db: A path or an SQLAlchemy URL. By default `KERNELPICK_DB`, else a file in the user's data folder.
        modules: Import names or paths of Python files that define more ops.
        devices: `"cpu"` or a GPU's index. By default the first GPU, or the CPU where there is none.
        retry_failed: Tries again the candidates that failed before, other than by a wrong result.
    """
    campaign = campaign if isinstance(campaign, Campaign) else Campaign.from_file(campaign)
    with contextlib.closing(start_runner(modules, devices, campaign.timeout_s)) as runner:
        machine = runner.machine
        plans = plan_families(campaign, machine.ops, machine.target)
        workers = max(1, core_count() - 2)  # One core each is left for this process and for the measuring child.
        builder = Builder(modules, machine.target, machine.lds_bytes, campaign.timeout_s, workers)
        with contextlib.closing(builder), Store(db or Settings.from_environment().db_or_default) as store:
            return run_campaign(campaign, plans, store, runner, builder, publish, retry_failed, progress)


def start_runner(modules: Sequence[str], devices: str | int | None, timeout_s: float) -> Runner:
    if importlib.util.find_spec("torch") is None:
        raise KernelpickError("tuning needs torch. Install your GPU's build of it, or: pip install 'kernelpick[tuner]'")
    return Runner([os.fspath(module) for module in modules], devices, timeout_s)


def run_campaign(
    campaign: Campaign,
    plans: Sequence[FamilyPlan],
    store: Store,
    runner: Runner,
    builder: Builder,
    publish: bool = True,
    retry_failed: bool = False,
    progress: Callable[[Progress], None] | None = None,
) -> TuneReport:
    start, machine = time.monotonic(), runner.machine
    specs = {plan.spec.name: plan.spec for plan in plans}.values()
    run = store.begin_campaign(campaign.model_dump(), machine.target.name, machine.toolchain, specs)
    served = store.compose()
    benches: list[Bench] = []
    results: dict[int, FamilyResult] = {}

    def tick(bench: Bench) -> None:
        if progress:
            fraction = max((time.monotonic() - start) / campaign.budget_s, len(results) / len(plans))
            trials, failures = (
                sum(b.ledger.counts["trials"] for b in benches),
                sum(len(b.ledger.failures) for b in benches),
            )
            progress(Progress(str(bench.plan), min(fraction, 1.0), trials, failures))

    status = "failed"
    try:
        for plan in plans:
            subject = Subject(plan.spec.name, plan.family, machine.target, machine.toolchain)
            ledger = Ledger(store, subject, plan.spec, machine.timing, retry_failed)
            ledger.campaign = run
            _include_earlier_sizes(plan, store.promotion(subject))
            benches.append(Bench(plan, ledger, served, runner, builder, tick))
        end = start + campaign.budget_s
        waiting = dict(enumerate(shares(_stakes(benches, start + 0.2 * campaign.budget_s))))
        for index in sorted(waiting, key=lambda index: -waiting[index]):
            bench, left_s = benches[index], end - time.monotonic()
            if left_s > 0 or not results:
                slot_s = min(left_s, max(_LEAST_SLOT_S, left_s * waiting[index] / sum(waiting.values())))
                results[index] = tune_family(bench, campaign, store, served, slot_s, end + GRACE_S + runner.restart_s)
            else:
                results[index] = family_result(bench, {}, [])
            del waiting[index]
        for bench in benches:
            bench.ledger.flush()
        digest = store.publish(f"campaign {campaign.name}").digest if publish else None
        report = TuneReport(
            campaign=campaign.name,
            target=machine.target.name,
            toolchain=dict(machine.toolchain),
            timing=machine.timing,
            cache_policy=machine.cache_policy,
            families=[results[index] for index in sorted(results)],
            snapshot=digest,
            elapsed_s=round(time.monotonic() - start, 2),
        )
        status = "failed" if report.problems else "finished"
        return report
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        with contextlib.suppress(KernelpickError):  # If the database is what failed, that is the error to show.
            store.end_campaign(run, status)


def _include_earlier_sizes(plan: FamilyPlan, promotion: Promotion | None) -> None:
    """Sizes tuned before stay tuned. Their trials are in the store, so they cost only what is new."""
    least = min(plan.weights.values())
    for winner in promotion.winners if promotion else ():
        for tokens in winner.latency_us:
            plan.weights.setdefault(tokens, least)


def _stakes(benches: Sequence[Bench], deadline: float) -> list[float]:
    """Each family's time at stake: its calls' weights times what they take now, or the mean if that is unknown."""
    if len(benches) == 1:
        return [1.0]
    incumbents = [(bench, tokens, bench.incumbent(tokens)) for bench in benches for tokens in bench.sizes]
    for bench, tokens, candidate in incumbents:
        if candidate not in bench.ledger.timed[tokens]:
            bench.build(candidate, [tokens])
    with contextlib.suppress(OutOfTime):
        for bench, tokens, candidate in incumbents:
            bench.deadline = deadline
            bench.measure(candidate, [tokens])
    times = {(bench, tokens): bench.ledger.latencies_us(tokens).get(c) for bench, tokens, c in incumbents}
    known = [us for us in times.values() if us] or [1.0]
    mean_us = sum(known) / len(known)
    return [
        sum(weight * (times.get((b, tokens)) or mean_us) for tokens, weight in b.plan.weights.items()) for b in benches
    ]
