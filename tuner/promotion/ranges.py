"""From a family's search to its winners: finals at the tuned sizes, then ranges between them.

A kernel's time is a staircase in tokens, with steps at multiples of its tile. So the sizes between are probed
at round numbers, and where two winners meet, the step is found by bisection. Every end of every range is a size
at which its winner passed a heat.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence

from kernelpick.core.snapshot.winners import Winner
from kernelpick.core.values import Candidate
from kernelpick.tuner.executors.process import OutOfTime
from kernelpick.tuner.family import judge
from kernelpick.tuner.family.bench import TRIAL_CALLS, Bench

# Up to this many, within this factor of the best quick timing. Those were not taken side by side: one may have
# been disturbed, and an H100's gap between launches drifts by 0.3 us, which is 5% of a small kernel.
FINALISTS = ((4, 2.0), (10, 1.07))
CONTENDERS = 5  # From each of the tuned sizes on either side of a probe.
PROBE_ROUNDS = 9
_LEAST_ROUNDS = 5
_LEAST_SAMPLE_US = 1000
# Between the tuned sizes, a new winner must gain this much: each is one more kernel to compile when an engine starts.
PROBE_MARGIN = 0.03
# A quick timing within this factor of the best may yet win a heat.
_CLOSE = 1.15
# Between two probes, a library's time strays by up to this factor from its time at the nearer of them.
_STRAY = 1.35
# Where it strays this far past a tiled kernel's time, the two get a heat.
_CLIFF = 1.08
# Bisection stops at a gap of this fraction of the size.
_RESOLUTION = 32


def probes_between(low: int, high: int) -> Iterator[int]:
    """3, 4, 6, 8 and 12; then multiples of 16, thinning out to eight in each doubling."""
    tokens = low
    while True:
        octave = 1 << (tokens.bit_length() - 1)
        step = max(1, octave // 2) if tokens < 16 else max(16, octave // 8)
        tokens += step - tokens % step
        if tokens >= high:
            return
        yield tokens


def _roundest_between(low: int, high: int) -> int:
    """Tiles are powers of two, so the likeliest step is at the number with the most trailing zeros."""
    shift = (low ^ (high - 1)).bit_length() - 1
    return (high - 1) >> shift << shift


class Ranges:
    """`finals` holds the heat at each tuned size, and `picks` the winner at each size that was decided."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._ledger = bench, bench.ledger
        self.finals: dict[int, judge.Heat] = {}
        self.picks: dict[int, Candidate] = {}
        self._joined: set[tuple[int, int]] = set()
        self._odd_checks: dict[int, Candidate] = {}

    def settle(self, probe_until: float) -> list[Winner]:
        """Decides all that the bench's deadline allows. Probing and bisection also stop at `probe_until`."""
        with contextlib.suppress(OutOfTime):
            while True:
                failures = set(self._ledger.failures)
                self.finals, self.picks, self._joined = {}, {}, set()
                self._decide_tuned_sizes(probe_until)
                self._probe(probe_until)
                self._find_cliffs(probe_until)
                self._join(probe_until)
                self._check_odd_sizes()
                # A pick that failed at a later size is out everywhere. The heats are kept, so starting over is cheap.
                if not (set(self._ledger.failures) - failures) & set(self.picks.values()):
                    break
        return self._winners()

    def _holder(self, tokens: int, heat: judge.Heat) -> Candidate | None:
        return next((candidate for candidate in self._bench.standing(tokens) if candidate in heat), None)

    def _rivals(self, tokens: int, judged_at: Sequence[int]) -> list[Candidate]:
        """The incumbent, and the default and PyTorch unless they are far behind at all of `judged_at`."""
        incumbent, *others = self._bench.standing(tokens)
        return [incumbent, *(c for c in others if not all(self._bench.is_far_behind(c, size) for size in judged_at))]

    def _rivals_between(self, tokens: int) -> list[Candidate]:
        return self._rivals(tokens, sorted(self.finals, key=lambda size: abs(size - tokens))[:2])[:2]

    def _close(self, tokens: int, among: Sequence[Candidate] | None = None, factor: float = _CLOSE) -> list[Candidate]:
        """The legal candidates whose quick timing is close to the best, fastest first."""
        limit_us = factor * self._ledger.best_us(tokens)
        times = self._ledger.latencies_us(tokens).items()
        return [
            c for c, us in times if us <= limit_us and (among is None or c in among) and self._bench.is_legal(c, tokens)
        ]

    def _decide_tuned_sizes(self, until: float) -> None:
        options: dict[int, list[Candidate]] = {}
        sizes = self._bench.sizes
        stakes = {tokens: self._bench.plan.weights[tokens] * self._ledger.best_us(tokens) for tokens in sizes}
        try:
            # Sizes that the search never reached come last, the smallest first.
            for tokens in sorted(sizes, key=lambda t: t if stakes[t] == math.inf else -stakes[t]):
                if tokens != sizes[0] and self._bench.is_too_slow(tokens, 3 * TRIAL_CALLS, until):
                    continue
                if heat := self._final(tokens, sizes):
                    self.finals[tokens] = heat
                    options[tokens] = judge.acceptable(heat, self._holder(tokens, heat))
        finally:
            # Among those that tie, take the fewest that cover every size.
            while options:
                entrants = dict.fromkeys(c for tokens in sorted(options) for c in options[tokens])
                pick = max(
                    entrants, key=lambda c: sum(1 - 0.01 * tied.index(c) for tied in options.values() if c in tied)
                )
                self.picks |= {tokens: pick for tokens, tied in options.items() if pick in tied}
                options = {tokens: tied for tokens, tied in options.items() if pick not in tied}

    def _final(self, tokens: int, sizes: Sequence[int]) -> judge.Heat:
        while True:
            leaders = [c for size in sizes for c in self._close(size)[:1]]
            finalists = [c for count, factor in FINALISTS for c in self._close(tokens, factor=factor)[:count]]
            finalists += self._close(tokens, leaders, factor=1.5)[:3]
            entrants = list(dict.fromkeys([*self._rivals(tokens, [tokens]), *finalists]))
            heat = self._bench.heat(tokens, entrants, self._rounds(tokens, entrants, len(sizes) - len(self.finals)))
            if tokens in self._bench.skipped or all(candidate in heat for candidate in finalists):
                return heat

    def _rounds(self, tokens: int, entrants: Sequence[Candidate], sizes_left: int) -> int:
        """Fewer where a whole final would not fit. The noise then counts for more against a challenger."""
        times = self._ledger.latencies_us(tokens)
        round_s = 1e-6 * sum(max(times.get(candidate, 0), _LEAST_SAMPLE_US) for candidate in entrants)
        fitting = 0.5 * (self._bench.deadline - time.monotonic()) / sizes_left / round_s
        return int(min(judge.ROUNDS, max(_LEAST_ROUNDS, fitting)))

    def _probe(self, until: float) -> None:
        probes = [
            (t, low, high) for low, high in itertools.pairwise(sorted(self.picks)) for t in probes_between(low, high)
        ]
        # Coarse to fine, so that a budget that ends early leaves even gaps.
        for tokens, low, high in sorted(probes, key=lambda probe: (probe[0] // (probe[0] & -probe[0]), probe[0])):
            # A size that an earlier run probed costs little, and leaving it out would coarsen that run's ranges.
            if time.monotonic() > until and not self._ledger.timed[tokens]:
                continue
            decided = sorted(self.picks, key=lambda size: (max(size / tokens, tokens / size), -size))
            chosen = list(dict.fromkeys(self.picks[size] for size in decided))
            contenders = [c for size in (high, low) for c in list(self._ledger.latencies_us(size))[:CONTENDERS]]
            for candidate in dict.fromkeys([*chosen[:4], *self._rivals(tokens, [low, high])]):
                self._bench.measure(candidate, [tokens])
            for candidate in dict.fromkeys(contenders):
                if self._is_worth_probing(candidate, tokens):
                    self._bench.measure(candidate, [tokens])
            # The nearest winners always enter, so that one disturbed quick timing does not add a winner.
            entrants = [*self._rivals(tokens, [low, high])[:2], *chosen[:2]]
            entrants += [*self._close(tokens)[:2], *self._close(tokens, chosen)[:2]]
            # Where the incumbent is the nearest winner and nothing comes close, it only has to pass the checks.
            unopposed = self._close(tokens) == chosen[:1] == entrants[:1]
            if heat := self._bench.heat(
                tokens, chosen[:1] if unopposed else entrants, 1 if unopposed else PROBE_ROUNDS
            ):
                tied = judge.acceptable(heat, self._holder(tokens, heat), PROBE_MARGIN)
                self.picks[tokens] = next((candidate for candidate in chosen if candidate in tied), tied[0])

    def _is_tiled(self, candidate: Candidate) -> bool:
        return self._ledger.spec.variants[candidate.variant].compiles

    def _is_worth_probing(self, candidate: Candidate, tokens: int) -> bool:
        """A tiled kernel is hardly faster here than at the next decided size below. A library may be."""
        below = (self._ledger.timed[size].get(candidate) for size in sorted(self.picks, reverse=True) if size < tokens)
        trial = next(filter(None, below), None)
        if trial is None or not self._is_tiled(candidate):
            return True
        best_us = self._ledger.best_us(tokens)
        tiled_us = next((us for c, us in self._ledger.latencies_us(tokens).items() if self._is_tiled(c)), math.inf)
        # It may win here, or be the best stand-in where a library that wins here falls off a cliff.
        return (trial.latency_us or 0) <= max(_CLOSE * best_us, min(_STRAY * best_us, tiled_us / _CLIFF))

    def _find_cliffs(self, until: float) -> None:
        """A library picks a kernel for each size, so its time is no staircase: between probes it may jump or drop."""
        times = self._ledger.latencies_us
        for low, high in itertools.pairwise(sorted(self.picks) if self._bench.target.backend != "cpu" else ()):
            holders = [self.picks[high], self.picks[low]]
            library = next((c for c in (*holders, *times(high)) if c in times(high) and not self._is_tiled(c)), None)
            tiled = next(filter(self._is_tiled, times(high)), None)
            if library is None or tiled is None:
                continue
            tiled_us = times(high)[tiled]  # Its step comes just after the lower end, so this holds for the whole gap.
            ends_us = [times(end)[library] for end in (low, high) if library in times(end)]
            if not min(ends_us) / _STRAY < tiled_us < max(ends_us) * _STRAY:
                continue
            for tokens in sorted({low + (high - low) * quarter // 4 | 1 for quarter in (1, 2, 3)} - {low, high}):
                if time.monotonic() > until and not self._ledger.timed[tokens]:
                    continue
                self._bench.measure(library, [tokens])
                ratio = times(tokens).get(library, math.inf) / tiled_us
                if any(ratio < 1 / _CLIFF if self._is_tiled(c) else ratio > _CLIFF for c in holders):
                    rivals = [*self._bench.standing(tokens)[:1], *holders, library, tiled]
                    if heat := self._bench.heat(tokens, rivals, PROBE_ROUNDS):
                        self.picks[tokens] = judge.acceptable(heat, self._holder(tokens, heat), PROBE_MARGIN)[0]

    def _join(self, until: float) -> None:
        """Covers the sizes between the decided ones, narrowing in on each step where the winners differ."""
        gaps = list(itertools.pairwise(sorted(self.picks)))
        # What needs no timing goes first, in case the deadline comes.
        gaps.sort(key=lambda gap: self.picks[gap[0]] == self.picks[gap[1]])
        while gaps:
            low, high = gaps.pop()
            below, above = self.picks[low], self.picks[high]
            if below == above or high - low == 1:
                self._joined.add((low, high))
            elif low % 2 and (high - low <= low // _RESOLUTION or time.monotonic() > until):
                self._fill(low, high)
            else:
                # A step comes just after a round size. If it did not, halve the gap.
                tokens = _roundest_between(low, high) if low % 2 else low + 1
                if heat := self._bench.heat(tokens, [below, above, *self._rivals_between(tokens)], PROBE_ROUNDS):
                    tied = judge.acceptable(heat, self._holder(tokens, heat))
                    self.picks[tokens] = next(c for c in (above, below, *tied) if c in tied)
                    gaps += (tokens, high), (low, tokens)

    def _fill(self, low: int, high: int) -> None:
        """Gives a gap that is not worth halving to the one that loses least at its two ends."""
        ends = (low + 1, high - 1)
        rivals = [self.picks[high], self.picks[low], *(c for tokens in ends for c in self._rivals_between(tokens))]
        heats = [self._bench.heat(tokens, rivals, PROBE_ROUNDS) for tokens in ends]
        if passed := [candidate for candidate in rivals if all(candidate in heat for heat in heats)]:
            pick = min(
                passed, key=lambda c: max(judge.lead(other, heat[c])[0] for heat in heats for other in heat.values())
            )
            self.picks |= dict.fromkeys(ends, pick)
            self._joined |= {(low, ends[0]), ends, (ends[1], high)}

    def _spans(self) -> Iterator[list[int]]:
        """The decided sizes, grouped into runs that one winner covers."""
        span: list[int] = []
        for tokens in sorted(self.picks):
            if span and not (self.picks[span[-1]] == self.picks[tokens] and (span[-1], tokens) in self._joined):
                yield span
                span = []
            span.append(tokens)
        if span:
            yield span

    def _lacks_odd_check(self, span: Sequence[int]) -> bool:
        """No tile divides an odd size above 1, so a winner that mishandles a partial tile fails there."""
        checked = [
            *span,
            *(t for t, pick in self._odd_checks.items() if span[0] < t < span[-1] and pick == self.picks[span[0]]),
        ]
        return span[-1] - span[0] > 1 and not any(tokens % 2 and tokens > 1 for tokens in checked)

    def _check_odd_sizes(self) -> None:
        for span in filter(self._lacks_odd_check, self._spans()):
            odd, pick = span[-1] - 1, self.picks[span[0]]
            if self._bench.heat(odd, [pick], 1):
                self._odd_checks[odd] = pick

    def _winners(self) -> list[Winner]:
        winners = []
        for whole in self._spans():
            pick = self.picks[whole[0]]
            if pick in self._ledger.failures:
                continue
            source = self._ledger.spec.variants[pick.variant].source
            for span in [[tokens] for tokens in whole] if self._lacks_odd_check(whole) else [whole]:
                latencies = {t: round(statistics.median(self.finals[t][pick]), 3) for t in span if t in self.finals}
                winners.append(Winner(span[0], span[-1], pick, source, latencies))
        return winners
