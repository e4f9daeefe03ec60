"""One family on the device: builds, trials and heats, none of them done twice."""

from __future__ import annotations

import functools
import math
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.trial import Build, Stage, Status, Trial
from kernelpick.core.values import Candidate, Values
from kernelpick.tuner.campaign.plan import FamilyPlan
from kernelpick.tuner.executors.builder import Builder
from kernelpick.tuner.executors.process import OutOfTime, SetupError
from kernelpick.tuner.executors.runner import Runner
from kernelpick.tuner.family.judge import Heat
from kernelpick.tuner.family.ledger import Ledger
from kernelpick.tuner.family.peers import TUNE_REMEDY, Peers, advised, installed_only

# A candidate whose first samples are this many times the best so far gets no more. One that spills gets less slack.
HOPELESS = 1.5
HOPELESS_IF_SPILLING = 1.1
# A default or baseline this many times slower than the best is left out of heats, whose length it would set.
FAR_BEHIND = 8.0
# About what a trial of a slow kernel makes, its checks included. A measurement that is cut off leaves nothing.
TRIAL_CALLS = 10
_ALWAYS_TRIED_S = 1.0


class Bench:
    """`served` is the snapshot from before this run. Past `deadline`, any work raises `OutOfTime`."""

    def __init__(
        self,
        plan: FamilyPlan,
        ledger: Ledger,
        served: Snapshot,
        runner: Runner,
        builder: Builder,
        tick: Callable[[Bench], None],
    ) -> None:
        self.ledger, self.builder = ledger, builder
        self.target = ledger.subject.target
        # As this device's own worker describes the op: the nodes of a cluster need not have the same packages.
        self._spec = runner.machine.ops.get(plan.spec.name, plan.spec)
        self.plan = installed_only(plan, self._spec, self.target)
        self._peers = Peers(self.plan, self._spec, ledger)
        self.deadline = math.inf
        self.skipped: dict[int, str] = {}
        # At each size, the bytes of weights that a call reads, and the time of a plain read of as many.
        self.floors: dict[int, tuple[int, float | None]] = {}
        self._served, self._runner, self._tick = served, runner, tick
        self._standing: dict[int, list[Candidate]] = {}
        self._builds: dict[Candidate, Future[Build]] = {}

    @property
    def sizes(self) -> list[int]:
        return [tokens for tokens in self.plan.sizes if tokens not in self.skipped]

    def is_legal(self, candidate: Candidate, tokens: int) -> bool:
        objection = self.plan.spec.objection(candidate, self.plan.shape(tokens), self.target)
        return objection is None and candidate not in self.ledger.failures and candidate.variant not in self._peers.out

    def defaults(self, tokens: int) -> list[Candidate]:
        """The first is the default, and the last is the baseline."""
        return list(self.plan.spec.legal_defaults(self.plan.shape(tokens), self.target))

    def incumbent(self, tokens: int) -> Candidate:
        """What an engine with this toolchain is served now."""
        choice = lookup(
            self._served, self.plan.spec, self.target, self.plan.shape(tokens), self.ledger.subject.toolchain
        )
        return Candidate(choice.variant, Values(choice.config))

    def standing(self, tokens: int) -> list[Candidate]:
        """Those that any winner is timed against: the incumbent, the default, PyTorch and the peers, in that order."""
        if tokens not in self._standing:
            defaults = self.defaults(tokens)
            self._standing[tokens] = list(dict.fromkeys([self.incumbent(tokens), defaults[0], defaults[-1]]))
        return list(dict.fromkeys([*self._standing[tokens], *self._peers.champions(tokens, self.is_legal)]))

    def is_far_behind(self, candidate: Candidate, tokens: int) -> bool:
        trial = self.ledger.timed[tokens].get(candidate)
        return trial is not None and (trial.latency_us or 0) > FAR_BEHIND * self.ledger.best_us(tokens)

    def is_too_slow(self, tokens: int, calls: int, until: float) -> bool:
        """Whether this many calls would run well past `until`, going by the largest size up to this that was timed."""
        known = [size for size in self.plan.sizes if size <= tokens and self.ledger.best_us(size) < math.inf]
        needed_s = 1e-6 * calls * self.ledger.best_us(max(known)) * tokens / max(known) if known else 0
        return needed_s > max(_ALWAYS_TRIED_S, until - time.monotonic())

    def build(self, candidate: Candidate, sizes: Iterable[int]) -> Future[Build]:
        future = self._builds.get(candidate)
        if future is None or future.cancelled() or (future.done() and future.exception()):
            known = self.ledger.builds.get(candidate)
            if known and known.status != "ok":
                future = Future()
                future.set_result(known)
            else:
                future = self.builder.submit(self.plan.spec, candidate, [self.plan.shape(tokens) for tokens in sizes])
                self.ledger.counts["compiled"] += self.plan.spec.variants[candidate.variant].compiles
            self._builds[candidate] = future
        return future

    def _built(self, candidate: Candidate, sizes: Sequence[int], stage: Stage) -> Build | None:
        """Waits for the build. One that cannot launch is recorded as a failed trial."""
        try:
            build = self.build(candidate, sizes).result(min(max(0, self.deadline - time.monotonic()), 1e6))
        except TimeoutError:
            raise OutOfTime from None
        if self.plan.spec.variants[candidate.variant].compiles:
            self.ledger.record_build(build)
        if build.status == "ok":
            return build
        self.fail(candidate, sizes[0], build.status, build.detail, stage)
        return None

    def fail(self, candidate: Candidate, tokens: int, status: Status, detail: str, stage: Stage) -> None:
        source, timing = self.plan.spec.variants[candidate.variant].source, self._runner.machine.timing
        self.ledger.record([Trial(candidate, source, tokens, status, detail, stage=stage, timing=timing)])

    def measure(self, candidate: Candidate, sizes: Iterable[int], proposed_for: int | None = None) -> None:
        """Checks and times a candidate at those of `sizes` that it has no trial for, up to its first failure."""
        missing = [t for t in sizes if t not in self.skipped and candidate not in self.ledger.timed[t]]
        missing = sorted((t for t in missing if self.is_legal(candidate, t)), key=lambda t: t != proposed_for)
        build = missing and self._built(candidate, missing, "search" if proposed_for else "extra")
        if not build:
            return
        slack = HOPELESS_IF_SPILLING if build.resources.get("spills") else HOPELESS
        trials: list[Trial] = []
        try:
            for tokens in missing:
                self._check_time()
                if self.is_too_slow(tokens, TRIAL_CALLS, self.deadline):
                    continue
                try:
                    trial = self._trial(candidate, tokens, slack * self.ledger.best_us(tokens))
                except SetupError as error:
                    self.skipped[tokens] = f"its inputs or reference could not be made: {error}"
                    continue
                if trial is None:
                    break
                trials.append(replace(trial, stage="search" if tokens == proposed_for else "extra"))
                if trial.status != "ok":
                    break
        finally:
            self.ledger.record(trials)
            self._tick(self)

    def _trial(self, candidate: Candidate, tokens: int, hopeless_us: float) -> Trial | None:
        run = functools.partial(
            self._runner.trial, self.plan.spec.name, candidate, self.plan.shape(tokens), hopeless_us
        )
        if self._peers.is_unstarted(candidate) and candidate != self.incumbent(tokens):
            return self._peers.first_trial(candidate, run, self.deadline)
        return advised(run(self.deadline), self._spec, TUNE_REMEDY)

    def heat(self, tokens: int, entrants: Iterable[Candidate], rounds: int) -> Heat:
        """Interleaved samples of the entrants that are legal at this size and pass the checks."""
        entrants = dict.fromkeys(entrants)
        for peer in filter(self._peers.is_unstarted, entrants):
            self.measure(peer, [tokens])  # On its own, so that a long build does not take the heat with it.
        legal = [c for c in entrants if self.is_legal(c, tokens) and tokens not in self.skipped]
        heat = self.ledger.heat_with(tokens, legal, rounds) if legal else {}
        if heat is None:
            for candidate in legal:
                self.build(candidate, [tokens])
            legal = [candidate for candidate in legal if self._built(candidate, [tokens], "final")]
            self._check_time()
            try:
                trials = self._runner.heat(self.plan.spec.name, legal, self.plan.shape(tokens), rounds, self.deadline)
            except SetupError as error:
                self.skipped[tokens] = f"its inputs or reference could not be made: {error}"
                return {}
            name, trials = uuid.uuid4().hex, [advised(trial, self._spec, TUNE_REMEDY) for trial in trials]
            self.ledger.record([replace(trial, stage="final", heat=name) for trial in trials])
            self._tick(self)
            heat = {trial.candidate: trial.samples_us for trial in trials if trial.status == "ok"}
        return heat

    def measure_floors(self) -> None:
        for tokens in self.sizes:
            if tokens not in self.floors and time.monotonic() < self.deadline:
                self.floors[tokens] = self._runner.floor(self.plan.spec.name, self.plan.shape(tokens), self.deadline)

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime
