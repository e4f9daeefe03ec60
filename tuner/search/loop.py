"""The search of one family: compile each proposal once, and time it at every size that it suits."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

from kernelpick.core.snapshot.trial import Build
from kernelpick.core.values import Candidate
from kernelpick.store import Store
from kernelpick.tuner.campaign.definition import Campaign
from kernelpick.tuner.effort import EFFORT
from kernelpick.tuner.family.bench import Bench
from kernelpick.tuner.search.hints import gather_hints
from kernelpick.tuner.search.listed import ListedSpace
from kernelpick.tuner.search.proposer import Proposer
from kernelpick.tuner.search.space import FamilySpace, SpaceRow, warn_if_empty


def shares(stakes: Sequence[float]) -> list[float]:
    """Half is split evenly and half by the time at stake, so that a small size is slowed but never starved."""
    total = sum(stakes)
    return [0.5 / len(stakes) + (0.5 * stake / total if total else 0.5 / len(stakes)) for stake in stakes]


@dataclass
class _Size:
    tokens: int
    proposer: Proposer
    proposals: int = 0
    fruitless: int = 0
    marks_us: dict[str, float] = field(default_factory=dict)

    @property
    def best_us(self) -> float:
        return min(self.marks_us.values(), default=0.0)

    def hear(self, variant: str, latency_us: float | None, was_own: bool) -> None:
        """A variant that is catching up keeps the search going, as one that takes the lead does."""
        self.fruitless += was_own
        if latency_us is not None and latency_us < self.marks_us.get(variant, math.inf) * (1 - EFFORT.gain):
            self.marks_us[variant] = latency_us
            if latency_us < EFFORT.in_the_running * self.best_us:
                self.fruitless = 0


class FamilySearch:
    """Each size has its own Optuna study, and all of them hear of every candidate.

    Where the op has listed variants, they are searched, all of them if time allows; or with `rivals`, the others.
    """

    def __init__(
        self, bench: Bench, campaign: Campaign, store: Store, sizes: Sequence[int], rivals: bool = False
    ) -> None:
        space: FamilySpace | ListedSpace
        self._is_listed = bool(bench.plan.spec.listed) and not rivals
        if self._is_listed:
            names = [name for name in bench.plan.spec.listed if name in bench.plan.variants]
            space = ListedSpace({t: [c for name in names for c in bench.listed(name, t)] for t in sizes})
        else:
            space = FamilySpace(bench.plan, bench.target, campaign.seed)
            warn_if_empty(bench.plan, space, bench.target)
        hints = (
            gather_hints(bench.plan, bench.ledger.subject, space, store, bench.served) if campaign.warm_start else {}
        )
        self._bench, self._ledger, self._space = bench, bench.ledger, space
        self._patience = campaign.patience
        self._sizes = [
            _Size(tokens, Proposer(space.at(tokens), campaign.sampler, campaign.seed + i, hints.get(tokens, ())))
            for i, tokens in enumerate(sizes)
        ]
        self._in_flight: dict[Candidate, tuple[Future[Build], int | None]] = {}
        self._binaries: dict[str, Candidate] = {}
        self._told: set[tuple[Candidate, int]] = set()
        # Known from `screen` to spill. They are measured only at a size that has nothing else left.
        self._spilling: list[Candidate] = []
        compiles = any(bench.plan.spec.variants[name].compiles for name in space.axes["variant"])
        self._compiles = compiles and bench.target.backend != "cpu"
        self._resume()
        self._seeds = deque(self._owed())

    def _resume(self) -> None:
        for size in self._sizes:
            for candidate in self._ledger.timed[size.tokens]:
                self._tell(candidate, [size])
        for candidate in self._ledger.failures:
            self._tell(candidate, self._sizes)
        for candidate, _ in self._ledger.excluded:
            self._tell(candidate, self._sizes)
        for candidate, build in self._ledger.builds.items():
            if build.status != "ok":  # Known from `screen`: it costs neither a compilation nor a proposal.
                self._tell(candidate, self._sizes)
            elif any(candidate in timed for timed in self._ledger.timed.values()):
                self._binaries.setdefault(build.binary, candidate)
            elif build.resources.get("spills"):
                self._spilling.append(candidate)
                for size in self._sizes:
                    size.proposer.reserve(self._space.row(candidate))

    def _owed(self) -> list[Candidate]:
        """What is measured before any proposal: the standing candidates, and what is new since the last run."""
        owed = [candidate for size in self._sizes for candidate in self._bench.standing(size.tokens)]
        known = [candidate for timed in self._ledger.timed.values() for candidate in timed]
        for size in self._sizes:
            space = size.proposer.space
            if not self._ledger.timed[size.tokens]:
                nearest = sorted(self._ledger.timed, key=lambda tokens: abs(math.log(tokens / size.tokens)))
                owed += [c for tokens in nearest[:4] for c in list(self._ledger.latencies_us(tokens))[:4]]
            elif not size.proposer.remaining:
                owed += [candidate for candidate in self._spilling if self._space.row(candidate) in space.index]
            elif self._is_settled(size):
                # A settled size still tries each variant and value that it has never seen, as after one is added.
                tried = {
                    pair
                    for c in (*known, *self._ledger.failures, *self._spilling, *owed)
                    for pair in _values(self._space.row(c))
                }
                for row in space.rows:
                    if not tried.issuperset(_values(row[:1] if self._is_listed else row)):
                        tried.update(_values(row))
                        owed.append(self._space.candidate(row))
        return list(dict.fromkeys(owed))

    def compile_ahead(self, waves: int = 1) -> None:
        width = waves * self._bench.builder.workers + 2 if self._compiles else 1
        while len(self._in_flight) < width and self._propose():
            pass

    def run(self, until: float, extra_s: float = 0) -> None:
        """Searches until every size is settled or exhausted, or until that moment on the bench's clock.

        While it has measured little, or makes large gains, it goes on for up to `extra_s` more.
        """
        covered, latest, measured = False, until + extra_s, 0
        while self._bench.now() < (end := latest if measured < EFFORT.least_searched else until):
            if self._bench.obstacle:
                return
            self.compile_ahead()
            if not self._in_flight:
                if covered:
                    return
                self._seeds, covered = deque(self._owed()), True
                continue
            if not any(future.done() for future, _ in self._in_flight.values()):
                self._bench.measure_floors()  # The device would stand idle while the first candidates compile.
            wait([future for future, _ in self._in_flight.values()], max(0, end - self._bench.now()), FIRST_COMPLETED)
            if ready := next((c for c, (future, _) in self._in_flight.items() if future.done()), None):
                before, measured = sum(self._stakes(self._sizes)), measured + 1
                self._measure(ready)
                if sum(self._stakes(self._sizes)) < (1 - EFFORT.large_gain) * before:
                    until = max(until, min(latest, self._bench.now() + EFFORT.after_large_gain_s))

    def _stakes(self, sizes: Sequence[_Size]) -> list[float]:
        return [self._bench.plan.weights[size.tokens] * size.best_us for size in sizes]

    def _around_the_best(self) -> list[Candidate]:
        """The untried neighbours of each size's leaders. A smooth model can settle one step short of a narrow peak.

        Peaks lie along the edge of what fits. So a neighbour that is too large is stepped down from in turn.
        """
        found: list[Candidate] = []
        for size in self._sizes if self._patience is None and not self._is_listed else ():
            space = size.proposer.space
            steps = [step for c in self._leaders(size) for step in space.steps_from(self._space.row(c))]
            steps += [down for step in filter(self._is_too_large, steps) for down in space.steps_from(step, ways=(-1,))]
            found += (self._space.candidate(step) for step in steps if size.proposer.is_free(step))
        return list(dict.fromkeys(found))

    def _is_too_large(self, row: SpaceRow) -> bool:
        build = self._ledger.builds.get(self._space.candidate(row))
        return build is not None and build.status == "too_large"

    def _leaders(self, size: _Size) -> list[Candidate]:
        """The fastest that have parameters, twice as many if a library is just ahead; and each near variant's."""
        times = self._ledger.latencies_us(size.tokens)
        own = [c for c in times if c.config and self._space.row(c) in size.proposer.space.index]
        near = [c for c in own if times[c] <= EFFORT.within_reach * self._ledger.best_us(size.tokens)]
        count = EFFORT.leaders * (2 if near and not next(iter(times)).config else 1)
        return list(dict.fromkeys([*own[:count], *{c.variant: c for c in reversed(near)}.values()]))

    def _is_settled(self, size: _Size, under_way: int = 0) -> bool:
        if not size.proposer.remaining or size.tokens in self._bench.skipped:
            return True
        if self._is_listed:
            return size.fruitless + under_way >= (self._patience or math.inf)
        candidates = len(size.proposer.space.rows)
        patience = self._patience or min(max(candidates // 10, EFFORT.patience[0]), EFFORT.patience[1])
        return candidates > EFFORT.small_space and size.fruitless + under_way >= patience

    def _propose(self) -> bool:
        while self._seeds:
            candidate = self._seeds.popleft()
            if candidate not in self._in_flight and self._sizes_for(candidate):
                self._launch(candidate, None)
                return True
            for size in self._sizes:
                size.proposer.reserve(self._space.row(candidate))
        under_way = Counter(tokens for _, tokens in self._in_flight.values())
        if not (sizes := [size for size in self._sizes if not self._is_settled(size, under_way[size.tokens])]):
            self._seeds = deque(self._around_the_best())
            return bool(self._seeds)
        due = zip(sizes, shares(self._stakes(sizes)), strict=True)
        size, _ = min(due, key=lambda pair: (pair[0].proposals + 1) / pair[1])
        size.proposals += 1
        row = size.proposer.ask()
        assert row is not None
        self._launch(self._space.candidate(row), size.tokens)
        return True

    def _sizes_for(self, candidate: Candidate) -> list[int]:
        row = self._space.row(candidate)
        return [
            size.tokens
            for size in self._sizes
            if candidate not in self._ledger.timed[size.tokens]
            and self._bench.is_legal(candidate, size.tokens)
            and (size.proposer.space.include(row) or candidate in self._bench.standing(size.tokens))
        ]

    def _launch(self, candidate: Candidate, proposed_for: int | None) -> None:
        row = self._space.row(candidate)
        for size in self._sizes:
            size.proposer.reserve(row)
        self._in_flight[candidate] = self._bench.build(candidate, self._sizes_for(candidate)), proposed_for

    def _measure(self, candidate: Candidate) -> None:
        future, proposed_for = self._in_flight.pop(candidate)
        build = future.result()
        twin = self._binaries.setdefault(build.binary, candidate) if build.binary else candidate
        if (
            twin != candidate
            and proposed_for
            and twin in self._ledger.timed[proposed_for]
            and not self._is_known(candidate)
        ):
            self._ledger.record_build(build)
            self._bench.fail(candidate, proposed_for, "duplicate", f"the same binary as {twin}", "search")
        else:
            self._bench.measure(candidate, self._sizes_for(candidate), proposed_for)
        self._tell(candidate, self._sizes)

    def _is_known(self, candidate: Candidate) -> bool:
        return any(
            candidate in self._ledger.timed[s.tokens] or candidate in self._bench.standing(s.tokens)
            for s in self._sizes
        )

    def _tell(self, candidate: Candidate, sizes: Sequence[_Size]) -> None:
        row, failure = self._space.row(candidate), self._ledger.failures.get(candidate)
        build = self._ledger.builds.get(candidate)
        for size in sizes:
            excluded = self._ledger.excluded.get((candidate, size.tokens))
            trial = failure or excluded or self._ledger.timed[size.tokens].get(candidate)
            if (candidate, size.tokens) in self._told or not (trial or (build and build.status != "ok")):
                continue
            self._told.add((candidate, size.tokens))
            latency_us = trial.latency_us if trial and not failure else None
            size.hear(
                candidate.variant,
                latency_us,
                trial is not None and trial.stage == "search" and trial.tokens == size.tokens,
            )
            # A library has no neighbours. If it leads, the sampler must still improve on the best that has.
            if not candidate.config or (failure and failure.status == "duplicate"):
                size.proposer.reserve(row)
            else:
                size.proposer.tell(row, latency_us)


def _values(row: Sequence[object]) -> list[tuple[object, int, object]]:
    return [(row[0], column, value) for column, value in enumerate(row)]
