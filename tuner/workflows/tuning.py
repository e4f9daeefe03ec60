"""`tune`: wires the roles together."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kernelpick.core.errors import KernelpickError
from kernelpick.store import Store
from kernelpick.store.opening import open_store
from kernelpick.tuner.campaign.definition import Campaign
from kernelpick.tuner.campaign.plan import FamilyPlan, plan_families
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.executors.opening import open_fleet
from kernelpick.tuner.executors.process import Halted
from kernelpick.tuner.executors.workers import Fleet
from kernelpick.tuner.family.bench import Bench
from kernelpick.tuner.promotion.report import TuneReport
from kernelpick.tuner.scheduler.schedule import Schedule, TuneFamily
from kernelpick.tuner.scheduler.turn import tune_family
from kernelpick.tuner.workflows.building import build_listed


@dataclass(frozen=True)
class TuneProgress:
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
    ray: str | None = None,
    channel: str | None = None,
    server: str | None = None,
    publish: bool = True,
    retry_failed: bool = False,
    progress: Callable[[TuneProgress], None] | None = None,
) -> TuneReport:
    """Tunes a campaign, promotes its winners and publishes a snapshot. Calling it again resumes.

    Args:
        campaign: A `Campaign`, or its YAML file.
        db: A path or an SQLAlchemy URL. By default `KERNELPICK_DB`, else a file in the user's data folder.
        modules: Import names or paths of Python files that define more ops.
        devices: `"cpu"`, a GPU's index, several as in `"0,2,3"`, or `"all"`. By default the first GPU, or the CPU
            where there is none.
        ray: The address of a Ray cluster, whose GPUs are used in place of this machine's.
        channel: The channel that gets the winners. By default `KERNELPICK_CHANNEL`, else `stable`.
        server: A server's URL, to work through in place of `db`. It needs `KERNELPICK_WRITE_TOKEN`.
        retry_failed: Tries again the candidates that failed before, other than by a wrong result.
    """
    campaign = campaign if isinstance(campaign, Campaign) else Campaign.from_file(campaign)
    with open_fleet(modules, devices, ray, campaign.timeout_s) as fleet:
        # Before the database is opened, so that a bad campaign does not create one.
        plans = {machine.kind: plan_families(campaign, machine.ops, machine.target) for machine in fleet.machines}
        with open_store(db, channel, server) as store:
            return run_campaign(
                campaign, fleet, store, plans_for=lambda machine: plans[machine.kind],
                publish=publish, retry_failed=retry_failed, progress=progress,
            )  # fmt: skip


def run_campaign(
    campaign: Campaign,
    fleet: Fleet,
    store: Store,
    *,
    plans_for: Callable[[Machine], Sequence[FamilyPlan]] | None = None,
    tune_family: TuneFamily = tune_family,
    publish: bool = True,
    retry_failed: bool = False,
    progress: Callable[[TuneProgress], None] | None = None,
) -> TuneReport:
    """Tunes on every kind of device in the fleet at once, each as a campaign of its own in the store.

    `tune_family` runs on one thread for each device, and again for a family whose worker was lost. `progress` is
    called from those threads, one call at a time.
    """
    machines, showing = fleet.machines, threading.Lock()
    plans = [plans_for(m) if plans_for else plan_families(campaign, m.ops, m.target) for m in machines]

    def preparing(what: str) -> None:
        if progress:
            with showing:
                progress(TuneProgress(what, 0.0, 0, 0))

    for machine, own in zip(machines, plans, strict=True):
        if any(plan.spec.listed for plan in own):
            fleet.together(
                [functools.partial(build_listed, w.runner, own, preparing) for w in fleet.workers_of(machine)]
            )
    start, served = time.monotonic(), store.compose()
    schedules: list[Schedule] = []

    def tick(bench: Bench) -> None:
        if fleet.halted.is_set():
            raise Halted
        if progress:
            ledgers = [ledger for schedule in schedules for ledger in schedule.ledgers]
            with showing:
                done = sum(len(schedule.results) for schedule in schedules) / len(ledgers)
                fraction = min(max((time.monotonic() - start) / campaign.budget_s, done), 1.0)
                trials = sum(ledger.counts["trials"] for ledger in ledgers)
                progress(
                    TuneProgress(str(bench.plan), fraction, trials, sum(len(ledger.failures) for ledger in ledgers))
                )

    status = "failed"
    try:
        for machine, own in zip(machines, plans, strict=True):
            if own:
                schedules.append(Schedule(campaign, machine, own, fleet, store, served, tick, retry_failed))
        fleet.together([functools.partial(schedule.run, start, tune_family) for schedule in schedules])
        for schedule in schedules:
            schedule.finish()
        used = [schedule.machine for schedule in schedules] or machines
        parts = dict.fromkeys(part for machine in used for part in machine.toolchain)
        report = TuneReport(
            campaign=campaign.name,
            target=_joined(machine.target.name for machine in used),
            toolchain={part: _joined(m.toolchain[part] for m in used if part in m.toolchain) for part in parts},
            timing=_joined(machine.timing for machine in used),
            cache_policy=_joined(machine.cache_policy for machine in used),
            families=[result for schedule in schedules for _, result in sorted(schedule.results.items())],
            snapshot=store.publish(f"campaign {campaign.name}").digest if publish else None,
            elapsed_s=round(time.monotonic() - start, 2),
        )
        status = "failed" if report.problems else "finished"
        return report
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        for schedule in schedules:
            with contextlib.suppress(KernelpickError):  # If the database is what failed, that is the error to show.
                schedule.end(status)


def _joined(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))
