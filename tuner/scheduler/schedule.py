"""One target's part of a campaign: which family goes to which device, and for how long."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.winners import Subject, Winner
from kernelpick.core.text import plural
from kernelpick.core.values import spell
from kernelpick.store import Store
from kernelpick.tuner.campaign.definition import Campaign
from kernelpick.tuner.campaign.plan import FamilyPlan, parts_of
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.effort import EFFORT
from kernelpick.tuner.executors.process import Halted, WorkerLost
from kernelpick.tuner.executors.workers import Fleet, Worker, together
from kernelpick.tuner.family.bench import Bench
from kernelpick.tuner.family.ledger import Ledger, timing_of
from kernelpick.tuner.promotion.report import FamilyResult, family_result
from kernelpick.tuner.scheduler.stakes import ScratchLedger, Times, expected_savings, stakes, time_holders
from kernelpick.tuner.scheduler.turn import Slot
from kernelpick.tuner.search.loop import FamilySearch, shares

TuneFamily = Callable[[Bench, Campaign, Store, Slot], FamilyResult]
_WAVES_AHEAD = 2


class _Turn(NamedTuple):
    family: int
    worker: Worker
    until: float


class Schedule:
    """A family stays on one device, unless that is lost. `results` are by the family's place in `plans`.

    A whole, the family of an op with parts, goes as soon as those of its parts are done, in time that is kept for it.
    """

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
        self._searches: dict[int, FamilySearch] = {}  # Those that have begun to compile.
        self._last_loss = ""
        self._parts = [parts_of(plan.spec, machine.ops) for plan in plans]
        wholes = sum(map(bool, self._parts))
        kept_s = min(EFFORT.kept_for_whole_s, EFFORT.kept_for_wholes * campaign.budget_s / max(1, wholes))
        self._kept_s = [kept_s if parts else 0.0 for parts in self._parts]
        self._earlier_first_calls_s = {worker: worker.runner.first_calls_s for worker in self._workers}
        specs = {plan.spec.name: plan.spec for plan in plans}.values()
        families = [{"op": plan.spec.name, "family": dict(plan.family), "tokens": plan.sizes} for plan in plans]
        definition = campaign.model_dump() | {"families": families}
        self._run = store.begin_campaign(definition, machine.target.name, machine.toolchain, specs)

    def run(self, start: float, tune_family: TuneFamily) -> None:
        """Returns early if the last worker is lost, so that other targets go on. `finish` then raises."""
        self.ledgers = [self._ledger(Ledger, plan) for plan in self._plans]
        for plan, ledger in zip(self._plans, self.ledgers, strict=True):
            plan.include_sizes(self._store.promotion(ledger.subject))
        times = self._times(EFFORT.stakes_until * self._campaign.budget_s)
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
                f"{unfinished} of {plural(len(self._plans), 'family', 'families')} to go; "
                f"the last was {self._last_loss}. What was measured is saved; the same command resumes"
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
        ledger = kind(self._store, subject, plan.spec, timing_of(plan, self.machine, self._served), self._retry_failed)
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

    def _times(self, allowed_s: float) -> list[Times]:
        workers, timed = self._workers, [index for index, parts in enumerate(self._parts) if not parts]
        times: list[Times] = [{}] * len(self._plans)
        if len(timed) <= len(workers):  # All start at once, with the whole budget.
            return times

        def time_some(place: int, worker: Worker) -> None:
            benches = {}
            for index in timed[place :: len(workers)]:
                ledger = self.ledgers[index] if len(workers) == 1 else self._ledger(ScratchLedger, self._plans[index])
                benches[index] = self._bench(self._plans[index], ledger, worker)
            try:
                for index, own in zip(benches, time_holders(list(benches.values()), allowed_s), strict=True):
                    times[index] = own
            except WorkerLost as error:
                self._lose(worker, error)

        together([functools.partial(time_some, *pair) for pair in enumerate(workers)], self._fleet.halted)
        return times

    def _deal(self, times: Sequence[Times], end: float, tune_family: TuneFamily, threads: ThreadPoolExecutor) -> None:
        at_stake, waiting = stakes(self._plans, times), list(range(len(self._plans)))
        ordinary = [index for index, parts in enumerate(self._parts) if not parts]
        running: dict[Future[FamilyResult], _Turn] = {}
        while running or (waiting and self._workers):
            if self._fleet.halted.is_set():
                raise Halted
            savings = expected_savings(self._plans, self.results)
            share = dict(zip(ordinary, shares([at_stake[i] * savings[i] for i in ordinary]), strict=True))
            # A family that could not even be timed goes last, since it may take all that is left.
            waiting.sort(key=lambda i: (i in share, i not in self._searches, not times[i], -share.get(i, 0), i))
            free = [worker for worker in self._workers if all(turn.worker is not worker for turn in running.values())]
            for worker in free[: len(waiting)]:
                worker.builder.set_busy(True)  # All before any starts, so that each sees its true share of the cores.
            while free and (ready := self._ready(waiting, [turn.family for turn in running.values()])):
                index, now, worker = ready[0], time.monotonic(), free[0]
                bench = self._bench(self._plans[index], self.ledgers[index], worker)
                # First calls are paid for by all the families that are left, but cost none its turn.
                late_s = worker.runner.first_calls_s - self._earlier_first_calls_s[worker]
                left_s, kept_s = end + late_s - now, self._kept_s[index]
                # The device time that is not yet promised, shared among the families that wait.
                spare_s = len(free) * (end - now) + sum(end - max(now, turn.until) for turn in running.values())
                spare_s -= sum(self._kept_s[i] for i in waiting)
                shared = sum(share.get(i, 0) for i in waiting)
                waiting.remove(index)
                if left_s + kept_s <= 0 and (self.results or running):
                    self.results[index] = family_result(bench, {}, self._earlier_winners(bench))
                    continue
                if kept_s:
                    length_s = kept_s + (0 if shared else min(end - now - kept_s, spare_s / (1 + len(waiting))))
                    length_s = max(kept_s, length_s)
                else:
                    length_s = min(left_s, max(EFFORT.least_slot_s, spare_s * share[index] / shared))
                most_s = max(end - now, length_s) + EFFORT.grace_s + worker.runner.restart_s
                ahead = functools.partial(self._compile_ahead, self._ready(waiting, []), worker)
                slot = Slot(length_s, most_s, end, self._searches.pop(index, None), ahead)
                future = threads.submit(tune_family, bench, self._campaign, self._store, slot)
                running[future] = _Turn(index, free.pop(0), now + length_s)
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
                    waiting.append(index)  # Its ledger goes with it, so only the measurement under way is done again.

    def _ready(self, waiting: Sequence[int], running: Sequence[int]) -> list[int]:
        unfinished = {self._plans[index].spec.name for index in (*waiting, *running)}
        return [index for index in waiting if not self._parts[index] & unfinished]

    def _compile_ahead(self, coming: Sequence[int], worker: Worker) -> None:
        """The cores would stand idle during a family's finals. With several devices, the others use them."""
        if coming and not self._parts[index := coming[0]] and self._workers == [worker]:
            bench = self._bench(self._plans[index], self.ledgers[index], worker)
            if bench.sizes:
                bench.catch_up(self._store)
                self._searches[index] = FamilySearch(bench, self._campaign, self._store, bench.sizes)
                self._searches[index].compile_ahead(_WAVES_AHEAD)
