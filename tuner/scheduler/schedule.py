"""One target's part of a campaign: which family goes to which device, and for how long."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.values import spell
from kernelpick.store import Store
from kernelpick.tuner.campaign.definition import Campaign
from kernelpick.tuner.campaign.plan import FamilyPlan
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.executors.process import Halted, WorkerLost
from kernelpick.tuner.executors.workers import Fleet, Worker, together
from kernelpick.tuner.family.bench import Bench
from kernelpick.tuner.family.ledger import Ledger
from kernelpick.tuner.promotion.report import FamilyResult, family_result
from kernelpick.tuner.scheduler.stakes import ScratchLedger, Times, stakes, time_incumbents
from kernelpick.tuner.search.loop import shares

TuneFamily = Callable[[Bench, Campaign, Store, Snapshot, float, float], FamilyResult]

# Past the budget, the finals of what was already searched get this long, so that the search is not wasted.
GRACE_S = 3.0
# A family is not started with less, unless it is the last of the budget. Better a few tuned than all rushed.
_LEAST_SLOT_S = 5.0
_STAKES_UNTIL = 0.2


class _Turn(NamedTuple):
    family: int
    worker: Worker
    until: float


class Schedule:
    """A family stays on one device, unless that is lost. `results` are by the family's place in `plans`."""

    def __init__(
        self,
        campaign: Campaign,
        machine: Machine,
        plans: Sequence[FamilyPlan],
        fleet: Fleet,
        store: Store,
        served: Snapshot,
        tick: Callable[[Bench], None],
        retry_failed: bool,
    ) -> None:
        self.machine = machine
        self.results: dict[int, FamilyResult] = {}
        self.ledgers: list[Ledger] = []
        self._campaign, self._plans, self._fleet = campaign, plans, fleet
        self._store, self._served, self._tick, self._retry_failed = store, served, tick, retry_failed
        self._benches: dict[tuple[Ledger, Worker], Bench] = {}
        self._last_loss = ""
        specs = {plan.spec.name: plan.spec for plan in plans}.values()
        families = [{"op": plan.spec.name, "family": dict(plan.family), "tokens": plan.sizes} for plan in plans]
        definition = campaign.model_dump() | {"families": families}
        self._run = store.begin_campaign(definition, machine.target.name, machine.toolchain, specs)

    def run(self, start: float, tune_family: TuneFamily) -> None:
        """Returns early if the last worker is lost, so that other targets go on. `finish` then raises."""
        self.ledgers = [self._ledger(Ledger, plan) for plan in self._plans]
        for plan, ledger in zip(self._plans, self.ledgers, strict=True):
            _include_earlier_sizes(plan, self._store.promotion(ledger.subject))
        times = self._times(start + _STAKES_UNTIL * self._campaign.budget_s)
        with ThreadPoolExecutor(len(self._workers) or 1, "kernelpick-family") as threads:
            try:
                self._deal(times, start + self._campaign.budget_s, tune_family, threads)
            except BaseException:
                self._fleet.halted.set()
                raise

    def finish(self) -> None:
        for ledger in self.ledgers:
            ledger.flush()
        if unfinished := len(self._plans) - len(self.results):
            raise WorkerLost(
                f"no worker is left for {self.machine.target.name} ({spell(self.machine.toolchain)}), with "
                f"{unfinished} of {len(self._plans)} families to go; the last was {self._last_loss}. "
                "What was measured is saved; the same command resumes"
            )

    def end(self, status: str) -> None:
        for worker in self._workers:
            worker.builder.set_busy(False)
        try:
            for ledger in self.ledgers:
                ledger.flush()  # The store may be closed next, under a commit that is still queued.
        finally:
            self._store.end_campaign(self._run, status)

    @property
    def _workers(self) -> list[Worker]:
        return self._fleet.workers_of(self.machine)

    def _ledger(self, kind: type[Ledger], plan: FamilyPlan) -> Ledger:
        subject = Subject(plan.spec.name, plan.family, self.machine.target, self.machine.toolchain)
        ledger = kind(self._store, subject, plan.spec, self.machine.timing, self._retry_failed)
        ledger.campaign = self._run
        return ledger

    def _bench(self, plan: FamilyPlan, ledger: Ledger, worker: Worker) -> Bench:
        if (ledger, worker) not in self._benches:
            self._benches[ledger, worker] = Bench(plan, ledger, self._served, worker.runner, worker.builder, self._tick)
        return self._benches[ledger, worker]

    def _earlier_winners(self, bench: Bench) -> list[Winner]:
        promotion = self._store.promotion(bench.ledger.subject)
        is_current = bench.plan.spec.is_current
        return [w for w in promotion.winners if is_current(w.candidate.variant, w.source)] if promotion else []

    def _lose(self, worker: Worker, error: WorkerLost) -> None:
        self._last_loss = f"{worker.name}: {error}"
        self._fleet.lose(worker, error)

    def _times(self, deadline: float) -> list[Times]:
        workers, count = self._workers, len(self._plans)
        times: list[Times] = [{}] * count
        if count <= len(workers):  # All start at once, with the whole budget.
            return times

        def time_some(place: int, worker: Worker) -> None:
            own = slice(place, None, len(workers))
            plans = self._plans[own]
            ledgers = self.ledgers if len(workers) == 1 else [self._ledger(ScratchLedger, plan) for plan in plans]
            try:
                benches = [self._bench(plan, ledger, worker) for plan, ledger in zip(plans, ledgers, strict=True)]
                times[own] = time_incumbents(benches, deadline)
            except WorkerLost as error:
                self._lose(worker, error)

        together([functools.partial(time_some, *pair) for pair in enumerate(workers)], self._fleet.halted)
        return times

    def _deal(self, times: Sequence[Times], end: float, tune_family: TuneFamily, threads: ThreadPoolExecutor) -> None:
        share = shares(stakes(self._plans, times))
        # A family that could not even be timed goes last, since it may take all that is left.
        place = [
            (not any(own.values()), -part, index) for index, (own, part) in enumerate(zip(times, share, strict=True))
        ]
        waiting = set(range(len(self._plans)))
        running: dict[Future[FamilyResult], _Turn] = {}
        while running or (waiting and self._workers):
            if self._fleet.halted.is_set():
                raise Halted
            free = [worker for worker in self._workers if all(turn.worker is not worker for turn in running.values())]
            for worker in free[: len(waiting)]:
                worker.builder.set_busy(True)  # All before any starts, so that each sees its true share of the cores.
            while waiting and free:
                index, now = min(waiting, key=place.__getitem__), time.monotonic()
                bench = self._bench(self._plans[index], self.ledgers[index], free[0])
                if now < end or not (self.results or running):
                    # The device time that is not yet promised, shared among the families that wait.
                    spare_s = len(free) * (end - now) + sum(end - max(now, turn.until) for turn in running.values())
                    slot_s = min(end - now, max(_LEAST_SLOT_S, spare_s * share[index] / sum(share[i] for i in waiting)))
                    worker = free.pop(0)
                    arguments = (
                        self._campaign,
                        self._store,
                        self._served,
                        slot_s,
                        end + GRACE_S + worker.runner.restart_s,
                    )
                    running[threads.submit(tune_family, bench, *arguments)] = _Turn(index, worker, now + slot_s)
                else:
                    self.results[index] = family_result(bench, {}, self._earlier_winners(bench))
                waiting.remove(index)
            for worker in free:
                worker.builder.set_busy(False)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, worker, _ = running.pop(future)
                worker.builder.set_busy(False)
                try:
                    self.results[index] = future.result()
                except WorkerLost as error:
                    self._lose(worker, error)
                    worker.builder.cancel()
                    waiting.add(index)  # Its ledger goes with it, so only the measurement under way is done again.


def _include_earlier_sizes(plan: FamilyPlan, promotion: Promotion | None) -> None:
    """Sizes tuned before stay tuned. Their trials are in the store, so they cost only what is new."""
    least = min(plan.weights.values())
    for winner in promotion.winners if promotion else ():
        for tokens in winner.latency_us:
            plan.weights.setdefault(tokens, least)
