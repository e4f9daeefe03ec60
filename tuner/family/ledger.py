"""What is known of one subject: read from the store, and written through to it as it is learnt."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.trial import INTERPRETED, UNSAFE, Build, Trial
from kernelpick.core.snapshot.winners import Subject
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.spec.rules import parse_rule
from kernelpick.core.values import Candidate, content_hash
from kernelpick.store import Store
from kernelpick.tuner.campaign.plan import FamilyPlan, parts_of
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.family.judge import Final

_writer = ThreadPoolExecutor(1, "kernelpick-write")


def timing_of(plan: FamilyPlan, machine: Machine, served: Snapshot) -> str:
    """The conditions under which the family's trials compare: the mode, and what its parts run."""
    scope, parts = {**machine.target.facts, **plan.family}, parts_of(plan.spec, machine.ops)
    variants = plan.spec.variants.values()
    if machine.interpreted and any(v.compiles and parse_rule(v.supports).may_hold(scope) for v in variants):
        return INTERPRETED
    if plan.spec.launch:  # Another recording has other contents at the same shape.
        return f"{machine.timing}, recording {plan.spec.launch['recording']}"
    if not parts:
        return machine.timing
    own = [p for p in served.promotions if p.subject.op in parts and p.subject.target.arch == machine.target.arch]
    winners = [
        [str(p.subject), [[str(w), w.source, sorted(w.latency_us.items())] for w in p.winners], str(p.barred)]
        for p in own
    ]
    specs = [machine.ops[name].to_dict() for name in sorted(parts & machine.ops.keys())]
    return f"{machine.timing}, parts {content_hash([specs, sorted(winners)])[:12]}"


class Ledger:
    """Holds only what still applies: results for the variants' present source, under the present `timing`.

    A candidate that failed at any size is out for the whole family. With `retry_failed`, earlier failures are
    forgotten, except wrong results. An incumbent's always are, wrong results too: nothing can win without it, and
    the engine runs it anyway.
    A peer is a library that picks or splits its kernel by the size, so its wrong result or refusal has it `excluded`
    from that size alone, and `retry_failed` forgets that too.
    """

    def __init__(self, store: Store | None, subject: Subject, spec: OpSpec, timing: str, retry_failed: bool) -> None:
        self.subject, self.spec, self.timing = subject, spec, timing
        self.campaign = 0
        self.timed: dict[int, dict[Candidate, Trial]] = defaultdict(dict)
        self.failures: dict[Candidate, Trial] = {}
        self.excluded: dict[tuple[Candidate, int], Trial] = {}
        self.builds: dict[Candidate, Build] = {}
        self.counts: Counter[str] = Counter()
        self._finals: dict[int, dict[str, dict[Candidate, Trial]]] = defaultdict(dict)
        self._store, self._retry_failed = store, retry_failed
        self._writing: Future[None] | None = None
        for build in store.builds(subject) if store else ():
            # A timeout may say more of a busy screening machine than of the candidate. One in `tune` is also a trial.
            forgiven = build.status == "timeout" or (retry_failed and build.status != "ok")
            if self._is_current(build) and not forgiven:
                self.builds[build.candidate] = build
        self.read_trials(timing)

    @property
    def is_rehearsal(self) -> bool:
        return self.timing == INTERPRETED

    def read_trials(self, timing: str) -> None:
        """Takes in what other campaigns have stored meanwhile. A failure that is known stays known."""
        self.flush()
        known = [*self.failures.values(), *self.excluded.values()] if timing == self.timing else []
        self.timing = timing
        for table in (self.timed, self.failures, self.excluded, self._finals):
            table.clear()
        for trial in self._store.trials(self.subject) if self._store else ():
            is_wrong = trial.status == "incorrect" and not self.only_excludes(trial)
            again = trial.candidate.variant == self.spec.incumbent or (self._retry_failed and not is_wrong)
            if self._is_current(trial) and trial.timing == timing and (trial.status == "ok" or not again):
                self._note(trial)
        for trial in known:
            self._note(trial)

    def only_excludes(self, trial: Trial) -> bool:
        variant = self.spec.variants.get(trial.candidate.variant)
        is_peer = variant and variant.needs and all(default.variant != variant.name for default in self.spec.defaults)
        return trial.status == "refused" or (trial.status == "incorrect" and bool(is_peer))

    def _is_current(self, result: Build | Trial) -> bool:
        variant = self.spec.variants.get(result.candidate.variant)
        return (
            variant is not None
            and variant.source == result.source
            and variant.misfit(result.candidate.config, self.subject.target) is None
        )

    def _note(self, trial: Trial) -> None:
        if self.only_excludes(trial):
            self.excluded[trial.candidate, trial.tokens] = trial
            self.timed[trial.tokens].pop(trial.candidate, None)
            return
        if trial.status != "ok":
            self.failures[trial.candidate] = trial
            return
        self.excluded.pop((trial.candidate, trial.tokens), None)
        if trial.candidate in self.failures and self.failures[trial.candidate].status != "incorrect":
            del self.failures[trial.candidate]  # It was tried again, and passed.
        if trial.stage == "final":
            self._finals[trial.tokens].setdefault(trial.heat, {})[trial.candidate] = trial
        else:
            self.timed[trial.tokens][trial.candidate] = trial

    def record(self, trials: Sequence[Trial]) -> None:
        assert self._store
        trials = [replace(trial, timing=self.timing) for trial in trials]
        self._write(self._store.add_trials, self.campaign, self.subject, trials)
        for trial in trials:
            self._note(trial)
            self.counts["trials"] += trial.stage != "final"

    def record_build(self, build: Build) -> None:
        assert self._store
        if self.builds.get(build.candidate) != build:
            self._write(self._store.add_builds, self.subject, [build])
            self.builds[build.candidate] = build

    def _write(self, write: Callable[..., None], *arguments: object) -> None:
        """Starts at once and goes on beside the next measurement, since a commit takes about as long as a trial."""
        self.flush()
        self._writing = _writer.submit(write, *arguments)

    def flush(self) -> None:
        """Waits until all that was recorded is committed, and raises what the store did."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def latencies_us(self, tokens: int) -> dict[Candidate, float]:
        """The quick timings at a size, fastest first, of the candidates that are still in."""
        times = {c: trial.latency_us or 0.0 for c, trial in self.timed[tokens].items() if c not in self.failures}
        return dict(sorted(times.items(), key=lambda item: item[1]))

    def best_us(self, tokens: int) -> float:
        """The fastest quick timing at a size; infinite before there is one."""
        return min(
            (t.latency_us or math.inf for c, t in self.timed[tokens].items() if c not in self.failures),
            default=math.inf,
        )

    def final_with(self, tokens: int, candidates: Sequence[Candidate], rounds: int) -> Final | None:
        """The latest final at this size that had all these candidates and at least as many rounds."""
        for trials in reversed(self._finals[tokens].values()):
            if all(c in trials and len(trials[c].samples_us) >= rounds for c in candidates):
                return {c: trials[c].samples_us for c in candidates}
        return None

    def excluded_from(self, candidate: Candidate, low: int, high: int) -> list[int]:
        """Of the sizes from `low` to `high`, both included."""
        return sorted(tokens for own, tokens in self.excluded if low <= tokens <= high and own == candidate)

    def is_unsafe(self, candidate: Candidate) -> bool:
        return candidate in self.failures and self.failures[candidate].status in UNSAFE
