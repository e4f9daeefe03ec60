"""What is known of one subject: read from the store, and written through to it as it is learnt."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kernelpick.core.snapshot.trial import UNSAFE, Build, Trial
from kernelpick.core.snapshot.winners import Subject
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Candidate
from kernelpick.store import Store
from kernelpick.tuner.family.judge import Heat

_writer = ThreadPoolExecutor(1, "kernelpick-write")


class Ledger:
    """Holds only what still applies: results for the variants' present source, in the present timing mode.

    A candidate that failed at any size is out for the whole family. With `retry_failed`, earlier failures are
    forgotten, except wrong results.
    """

    def __init__(self, store: Store | None, subject: Subject, spec: OpSpec, timing: str, retry_failed: bool) -> None:
        self.subject, self.spec = subject, spec
        self.campaign = 0
        self.timed: dict[int, dict[Candidate, Trial]] = defaultdict(dict)
        self.failures: dict[Candidate, Trial] = {}
        self.builds: dict[Candidate, Build] = {}
        self.counts: Counter[str] = Counter()
        self._heats: dict[int, dict[str, dict[Candidate, Trial]]] = defaultdict(dict)
        self._store = store
        self._writing: Future[None] | None = None
        for build in store.builds(subject) if store else ():
            # A timeout may say more of a busy screening machine than of the candidate. One in `tune` is also a trial.
            forgiven = build.status == "timeout" or (retry_failed and build.status != "ok")
            if self._is_current(build) and not forgiven:
                self.builds[build.candidate] = build
        for trial in store.trials(subject) if store else ():
            forgiven = retry_failed and trial.status not in ("ok", "incorrect")
            if self._is_current(trial) and trial.timing == timing and not forgiven:
                self._note(trial)

    def _is_current(self, result: Build | Trial) -> bool:
        variant = self.spec.variants.get(result.candidate.variant)
        return (
            variant is not None
            and variant.source == result.source
            and variant.misfit(result.candidate.config, self.subject.target) is None
        )

    def _note(self, trial: Trial) -> None:
        if trial.status != "ok":
            self.failures[trial.candidate] = trial
            return
        if trial.candidate in self.failures and self.failures[trial.candidate].status != "incorrect":
            del self.failures[trial.candidate]  # It was tried again, and passed.
        if trial.stage == "final":
            self._heats[trial.tokens].setdefault(trial.heat, {})[trial.candidate] = trial
        else:
            self.timed[trial.tokens][trial.candidate] = trial

    def record(self, trials: Sequence[Trial]) -> None:
        assert self._store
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

    def heat_with(self, tokens: int, candidates: Sequence[Candidate], rounds: int) -> Heat | None:
        """The latest heat at this size that had all these candidates and at least as many rounds."""
        for trials in reversed(self._heats[tokens].values()):
            if all(c in trials and len(trials[c].samples_us) >= rounds for c in candidates):
                return {c: trials[c].samples_us for c in candidates}
        return None

    def is_unsafe(self, candidate: Candidate) -> bool:
        return candidate in self.failures and self.failures[candidate].status in UNSAFE
