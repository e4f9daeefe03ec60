"""One family on the device: builds, trials and finals, none of them done twice."""

from __future__ import annotations

import functools
import math
import statistics
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

from kernelpick.core.lookup.choice import Choice
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.trial import LEFT_ALONE, Build, Stage, Status, Trial
from kernelpick.core.snapshot.winners import Promotion
from kernelpick.core.values import Candidate, Values
from kernelpick.store import Store
from kernelpick.tuner.campaign.plan import FamilyPlan
from kernelpick.tuner.child.jobs import BytesJob, FinalJob, Floor, FloorJob, TrialJob
from kernelpick.tuner.child.machine import too_large
from kernelpick.tuner.effort import EFFORT
from kernelpick.tuner.executors.builder import Builder
from kernelpick.tuner.executors.process import OutOfTime, SetupError, ShapeDeclined
from kernelpick.tuner.executors.runner import Runner
from kernelpick.tuner.family.judge import Final
from kernelpick.tuner.family.ledger import Ledger, timing_of
from kernelpick.tuner.family.peers import TUNE_REMEDY, Peers, advised, installed_only

_ALWAYS_TRIED_S = 1.0


class Bench:
    """`served` is the snapshot that winners are judged against, and `previous` the family's promotion in it.

    Past `deadline`, which is on the clock of `now`, any work raises `OutOfTime`. So it does with an `obstacle`.
    """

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
        self.floors: dict[int, Floor] = {}
        self.served = served
        self.previous: Promotion | None = None
        self._runner, self._tick = runner, tick
        self._document: str | None = None
        self._choices: dict[int, Choice] = {}
        self._sized: set[int] = set()
        self._lists: dict[tuple[str, int], Mapping[Candidate, None]] = {}
        self.rivals_us: dict[int, tuple[Candidate, float]] = {}
        self._builds: dict[Candidate, Future[Build]] = {}
        name = plan.spec.incumbent
        self.incumbent = plan.spec.variants[name].complete({}, self.target) if name else None
        self._skip_unsupported()

    def catch_up(self, store: Store) -> None:
        """Takes the database as it is now: what is served, and other campaigns' trials and sizes."""
        # In this order, so that a promotion between the two is found out when this run promotes.
        self.previous, self.served, self._choices = store.promotion(self.ledger.subject), store.compose(), {}
        self.plan.include_sizes(self.previous)
        self._skip_unsupported()
        self.ledger.read_trials(timing_of(self.plan, self._runner.machine, self.served))
        self._peers.forget_left_out()
        self._document = self.served.to_json(self.target.arch) if self.plan.spec.parts else None

    def _skip_unsupported(self) -> None:
        for tokens in self.plan.sizes:
            if self.incumbent and (
                why := self.plan.spec.objection(self.incumbent, self.plan.shape(tokens), self.target)
            ):
                self.skipped[tokens] = f"the incumbent {self.incumbent.variant} {why}"

    def _skip(self, tokens: int, error: SetupError) -> None:
        if isinstance(error, ShapeDeclined):
            self.skipped[tokens] = f"{LEFT_ALONE}: {error}"
        elif self.plan.spec.launch:  # It may have faulted the device, and would again at the next size.
            self.skipped |= dict.fromkeys(self.plan.sizes, f"{LEFT_ALONE}: it cannot be replayed: {error}")
        else:
            self.skipped[tokens] = f"its inputs or reference could not be made: {error}"

    def now(self) -> float:
        """A clock that stands still during first calls."""
        return time.monotonic() - self._runner.first_calls_s

    def wall(self, moment: float) -> float:
        """A moment of that clock as one of `time.monotonic`, if no more first calls come."""
        return moment + self._runner.first_calls_s

    @property
    def obstacle(self) -> str | None:
        """Why the incumbent cannot be checked and timed, if so."""
        if self.incumbent in self.ledger.failures:
            trial = self.ledger.failures[self.incumbent]
            cause = f"failed at tokens={trial.tokens} ({trial.status}: {trial.detail}); the next run starts afresh"
        elif self.incumbent and self.incumbent.variant in self._peers.out:
            cause = f"needs {self._spec.variants[self.incumbent.variant].needs}, which is not installed"
        else:
            return None
        return f"nothing is promoted, since the incumbent {self.incumbent.variant} {cause}"

    @property
    def sizes(self) -> list[int]:
        return [tokens for tokens in self.plan.sizes if tokens not in self.skipped and not self.obstacle]

    def is_legal(self, candidate: Candidate, tokens: int) -> bool:
        spec, ledger = self.plan.spec, self.ledger
        if (
            candidate in ledger.failures
            or (candidate, tokens) in ledger.excluded
            or candidate.variant in self._peers.out
        ):
            return False
        if spec.objection(candidate, self.plan.shape(tokens), self.target):
            return False
        return candidate.variant not in spec.listed or candidate in self.listed(candidate.variant, tokens)

    def listed(self, variant: str, tokens: int) -> Mapping[Candidate, None]:
        """What the engine lists, in its order. If it cannot, the size is skipped."""
        if (variant, tokens) not in self._lists:
            found: Mapping[Candidate, None] = {}
            try:
                if tokens not in self.skipped:
                    found = dict.fromkeys(self._runner.listed(self.plan.spec.name, variant, self.plan.shape(tokens)))
            except ShapeDeclined as error:
                self._skip(tokens, error)
            except SetupError as error:
                self._peers.drop(variant, f"its candidates could not be listed: {error}")
            # Most sizes have the same thousands.
            self._lists[variant, tokens] = next((own for own in self._lists.values() if own == found), found)
        return self._lists[variant, tokens]

    def withdraw_rivals(self) -> None:
        """Our own kernels cannot be rows of an engine's table. The fastest meets the best row, and then all are out."""
        spec = self.plan.spec
        ours = {name for name in spec.variants if spec.listed and name not in (*spec.listed, spec.incumbent)}
        try:
            for tokens in self.sizes if ours else ():
                times = self.ledger.latencies_us(tokens)
                if rival := next((c for c in times if c.variant in ours), None):
                    row = [c for c in times if c.variant in spec.listed][:1]
                    if samples := self.final(tokens, [rival, *row], EFFORT.probe_rounds).get(rival):
                        self.rivals_us[tokens] = rival, round(statistics.median(samples), 3)
        finally:
            self._peers.leave_out(ours)

    def defaults(self, tokens: int) -> list[Candidate]:
        """The first is the default, and the last is the baseline."""
        return list(self.plan.spec.legal_defaults(self.plan.shape(tokens), self.target))

    def _choice(self, tokens: int) -> Choice:
        if tokens not in self._choices:
            shape, toolchain = self.plan.shape(tokens), self.ledger.subject.toolchain
            self._choices[tokens] = lookup(self.served, self.plan.spec, self.target, shape, toolchain)
        return self._choices[tokens]

    def holder(self, tokens: int) -> Candidate:
        """What an engine with this toolchain is served now."""
        return Candidate(self._choice(tokens).variant, Values(self._choice(tokens).config))

    def standing(self, tokens: int) -> list[Candidate]:
        """Those that any winner is timed against: the holder, the default, PyTorch and the peers, in that order."""
        return list(dict.fromkeys([self.holder(tokens), *self._fixtures(tokens)]))

    def protected(self, tokens: int) -> list[Candidate]:
        """Those that no winner may be slower than. A stale holder is not, or no run could merge an old one's ranges."""
        return self._fixtures(tokens) if self._choice(tokens).stale else self.standing(tokens)

    def _fixtures(self, tokens: int) -> list[Candidate]:
        defaults, variants = self.defaults(tokens), self.plan.spec.variants
        # An op with parts is not searched unless it has parameters.
        plain = [Candidate(v, Values()) for v in self.plan.variants if self.plan.spec.parts and not variants[v].params]
        return [defaults[0], defaults[-1], *plain, *self._peers.champions(tokens, self.is_legal)]

    def is_far_behind(self, candidate: Candidate, tokens: int) -> bool:
        trial = self.ledger.timed[tokens].get(candidate)
        return trial is not None and (trial.latency_us or 0) > EFFORT.far_behind * self.ledger.best_us(tokens)

    def is_too_slow(self, tokens: int, calls: int, until: float) -> bool:
        """Whether this many calls would run well past `until` on the wall clock, going by the nearest size below."""
        known = [size for size in self.plan.sizes if size <= tokens and self.ledger.best_us(size) < math.inf]
        needed_s = 1e-6 * calls * self.ledger.best_us(max(known)) * tokens / max(known) if known else 0
        if needed_s <= max(_ALWAYS_TRIED_S, until - time.monotonic()):
            return False
        if tokens not in self._sized:  # No budget would help one that does not fit, and the report should say so.
            self._sized.add(tokens)
            nbytes = self._runner.ask(BytesJob(self.plan.spec.name, self.plan.shape(tokens)), math.inf)
            if cause := too_large(nbytes, self._runner.machine.memory_bytes):
                self.skipped[tokens] = cause
        return True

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
        future = self.build(candidate, sizes)
        # It compiles at its first call, which is off the clock. A compiling child may still be importing its engine.
        if candidate == self.incumbent and not future.done():
            return Build(candidate, self.plan.spec.variants[candidate.variant].source, "ok")
        try:
            build = future.result(min(max(0, self.deadline - self.now()), 1e6))
        except TimeoutError:
            raise OutOfTime from None
        if self.plan.spec.variants[candidate.variant].compiles:
            self.ledger.record_build(build)
        if build.status in ("ok", "refused"):  # A refusal holds for some sizes only, and each trial finds its own.
            return build
        self.fail(candidate, sizes[0], build.status, build.detail, stage)
        return None

    def fail(self, candidate: Candidate, tokens: int, status: Status, detail: str, stage: Stage) -> None:
        source = self.plan.spec.variants[candidate.variant].source
        self.ledger.record([Trial(candidate, source, tokens, status, detail, stage=stage)])

    def measure(self, candidate: Candidate, sizes: Iterable[int], proposed_for: int | None = None) -> None:
        """Checks and times a candidate at those of `sizes` that it has no trial for, up to its first failure."""
        due = [t for t in sizes if t not in self.skipped and candidate not in self.ledger.timed[t]]
        due = sorted((t for t in due if self.is_legal(candidate, t)), key=lambda t: t != proposed_for)
        build = due and self._built(candidate, due, "search" if proposed_for else "extra")
        if not build:
            return
        slack = EFFORT.hopeless_if_spilling if build.resources.get("spills") else EFFORT.hopeless
        trials: list[Trial] = []
        try:
            for tokens in due:
                self._check_time()
                if tokens in self.skipped or self.is_too_slow(tokens, EFFORT.trial_calls, self.wall(self.deadline)):
                    continue
                try:
                    trial = self._trial(candidate, tokens, slack * self.ledger.best_us(tokens))
                except SetupError as error:
                    self._skip(tokens, error)
                    continue
                if trial is None:
                    break
                trials.append(replace(trial, stage="search" if tokens == proposed_for else "extra"))
                if trial.status != "ok" and not self.ledger.only_excludes(trial):
                    break
        finally:
            self._peers.warn_of(trials)
            self.ledger.record(trials)
            self._tick(self)

    def _trial(self, candidate: Candidate, tokens: int, hopeless_us: float) -> Trial | None:
        job = TrialJob(self.plan.spec.name, self.plan.shape(tokens), candidate, hopeless_us, snapshot=self._document)
        run = functools.partial(self._runner.trial, job)
        if self._peers.is_unstarted(candidate) and candidate != self.holder(tokens):
            return self._peers.first_trial(candidate, run, self.now(), self.deadline)
        return advised(run(self.deadline), self._spec, TUNE_REMEDY)

    def final(self, tokens: int, entrants: Iterable[Candidate], rounds: int) -> Final:
        """Interleaved samples of the entrants that are legal here and pass the checks. None without the incumbent's."""
        entrants = dict.fromkeys([*entrants, *filter(None, [self.incumbent])])
        for peer in filter(self._peers.is_unstarted, entrants):
            self.measure(peer, [tokens])  # On its own, so that a long build does not take the final with it.
        if self.obstacle:
            raise OutOfTime
        legal = [c for c in entrants if self.is_legal(c, tokens) and tokens not in self.skipped]
        final = self.ledger.final_with(tokens, legal, rounds) if legal else {}
        if final is None:
            for candidate in legal:
                self.build(candidate, [tokens])
            legal = [candidate for candidate in legal if self._built(candidate, [tokens], "final")]
            self._check_time()
            job = FinalJob(self.plan.spec.name, self.plan.shape(tokens), legal, rounds, snapshot=self._document)
            try:
                trials = self._runner.final(job, self.deadline)
            except SetupError as error:
                self._skip(tokens, error)
                return {}
            name, trials = uuid.uuid4().hex, [advised(trial, self._spec, TUNE_REMEDY) for trial in trials]
            self._peers.warn_of(trials)
            self.ledger.record([replace(trial, stage="final", heat=name) for trial in trials])
            self._tick(self)
            final = {trial.candidate: trial.samples_us for trial in trials if trial.status == "ok"}
        return final if self.incumbent is None or self.incumbent in final else {}

    def measure_floors(self) -> None:
        # How much of its tensors a recorded launch reads is not known.
        for tokens in () if self.plan.spec.launch else self.sizes:
            if tokens not in self.floors and self.now() < self.deadline:
                job = FloorJob(self.plan.spec.name, self.plan.shape(tokens))
                self.floors[tokens] = self._runner.ask(job, self.deadline) or Floor()

    def _check_time(self) -> None:
        if self.now() > self.deadline or self.obstacle:
            raise OutOfTime
