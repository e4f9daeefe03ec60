"""From a family's search to its winners: finals at the tuned sizes, then ranges between them.

A kernel's time is a staircase in tokens, with steps at multiples of its tile. So the sizes between are probed
at round numbers, and where two winners meet, the step is found by bisection. Every end of every range is a size
at which its winner passed a final, except where a gap is left to the incumbent.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from kernelpick.core.snapshot.winners import Winner
from kernelpick.core.values import Candidate
from kernelpick.tuner.effort import EFFORT
from kernelpick.tuner.executors.process import OutOfTime
from kernelpick.tuner.family import judge
from kernelpick.tuner.family.bench import Bench
from kernelpick.tuner.promotion.finals import Finals


def probes_between(low: int, high: int, coarse: bool = False) -> Iterator[int]:
    """3, 4, 6, 8 and 12; then multiples of 16, thinning out to eight in each doubling, or two if `coarse`."""
    tokens = low
    while True:
        octave = 1 << (tokens.bit_length() - 1)
        step = max(1, octave // 2) if tokens < 16 or coarse else max(16, octave // 8)
        tokens += step - tokens % step
        if tokens >= high:
            return
        yield tokens


def _roundest_between(low: int, high: int) -> int:
    """Tiles are powers of two, so the likeliest step is at the number with the most trailing zeros."""
    shift = (low ^ (high - 1)).bit_length() - 1
    return (high - 1) >> shift << shift


class Ranges:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._ledger = bench, bench.ledger
        self._is_whole = bool(bench.plan.spec.parts)
        self._odd_checks: set[tuple[int, Candidate]] = set()
        self.finals = Finals(bench)
        # The winner at each size that was decided, and the gaps between those that are covered.
        self._picks: dict[int, Candidate] = {}
        self._joined: set[tuple[int, int]] = set()

    def settle(self, refine_until: Callable[[], float]) -> list[Winner]:
        """Decides all that the bench's deadline allows. Probing and bisection also stop at a time on the wall clock."""
        while True:
            failures, excluded = set(self._ledger.failures), set(self._ledger.excluded)
            with contextlib.suppress(OutOfTime):
                self.finals.hold_tuned(self._bench.wall(self._bench.deadline) if self._is_whole else refine_until())
            if self._is_whole:  # It is of use only with no gap, so that comes first.
                self._connect(-math.inf)
            until = refine_until()
            probe_until = until - (1 - EFFORT.probing_share) * max(0, until - time.monotonic())
            with contextlib.suppress(OutOfTime):
                self._probe(probe_until)
                self._find_cliffs(probe_until)
            self._connect(until)
            if self._bench.obstacle:
                return []
            # A pick that failed at a later size is out everywhere. The finals are kept, so starting over is cheap.
            failed = (self._ledger.failures.keys() - failures) | {c for c, _ in self._ledger.excluded.keys() - excluded}
            if not failed & set(self._picks.values()):
                return self._winners()
            self.finals = Finals(self._bench)

    def _probe(self, until: float) -> None:
        close, picks = self.finals.close, self.finals.picks()
        gaps = itertools.pairwise(sorted(self.finals.tuned))
        probes = [(t, low, high) for low, high in gaps for t in probes_between(low, high, self._is_whole)]
        for tokens, _, _ in probes if time.monotonic() < until else ():
            holder = self._bench.holder(tokens)
            if holder not in self._ledger.timed[tokens] and self._bench.is_legal(holder, tokens):
                self._bench.build(holder, [tokens])
        # Coarse to fine, so that a budget that ends early leaves even gaps.
        for tokens, low, high in sorted(probes, key=lambda probe: (probe[0] // (probe[0] & -probe[0]), probe[0])):
            # A size that an earlier run probed costs little, and leaving it out would coarsen that run's ranges.
            if time.monotonic() > until and not self._ledger.timed[tokens]:
                continue
            decided = sorted(picks, key=lambda size: (max(size / tokens, tokens / size), -size))
            nearest = list(dict.fromkeys(picks[size] for size in decided))
            chosen = list(dict.fromkeys([*nearest[:3], picks[high], picks[low]]))
            contenders = [c for size in (high, low) for c in list(self._ledger.latencies_us(size))[: EFFORT.contenders]]
            for candidate in dict.fromkeys([*chosen, *self.finals.rivals(tokens, [low, high])]):
                self._bench.measure(candidate, [tokens])
            for candidate in dict.fromkeys(contenders):
                if self._is_worth_probing(candidate, tokens, decided):
                    self._bench.measure(candidate, [tokens])
            # Where the holder is the nearest winner and nothing comes close, it only has to pass the checks.
            if close(tokens) == chosen[:1] == [self._bench.holder(tokens)] and self._bench.incumbent in (
                None,
                chosen[0],
            ):
                final = self.finals.hold(tokens, chosen[:1], 1)
            else:
                # The nearest winners always enter, so that one disturbed quick timing does not add a winner.
                newcomers = [] if close(tokens, chosen, 1 + EFFORT.margin) else close(tokens)[:2]
                final = self.finals.hold_between(tokens, [*chosen[:2], *close(tokens, chosen), *newcomers])
            if final:
                picks[tokens] = self._first_to_tie(tokens, chosen)

    def _first_to_tie(self, tokens: int, preferred: Sequence[Candidate]) -> Candidate:
        """The first that is level with the best of these; failing all, the fastest that has earned the size."""
        claims = self.finals.claims[tokens]
        losses = {candidate: claims[candidate].loss for candidate in preferred if candidate in claims}
        tied = (candidate for candidate, loss in losses.items() if loss <= min(losses.values()) + EFFORT.probe_margin)
        return next(itertools.chain(tied, (candidate for candidate, claim in claims.items() if claim.earned)))

    def _is_tiled(self, candidate: Candidate) -> bool:
        return self._ledger.spec.variants[candidate.variant].compiles and candidate != self._bench.incumbent

    def _is_worth_probing(self, candidate: Candidate, tokens: int, decided: Sequence[int]) -> bool:
        """A tiled kernel is hardly faster here than at the next decided size below. A library may be."""
        trial = next(filter(None, (self._ledger.timed[size].get(candidate) for size in decided if size < tokens)), None)
        if trial is None or not self._is_tiled(candidate):
            return True
        best_us = self._ledger.best_us(tokens)
        tiled_us = next((us for c, us in self._ledger.latencies_us(tokens).items() if self._is_tiled(c)), math.inf)
        # It may win here, or be the best stand-in where a library that wins here falls off a cliff.
        stand_in_us = min(EFFORT.stray * best_us, tiled_us / EFFORT.cliff)
        return (trial.latency_us or 0) <= max(EFFORT.close * best_us, stand_in_us)

    def _find_cliffs(self, until: float) -> None:
        """A library picks a kernel for each size, so its time is no staircase: between probes it may jump or drop."""
        times, picks = self._ledger.latencies_us, self.finals.picks()
        for low, high in itertools.pairwise(sorted(picks) if self._bench.target.backend != "cpu" else ()):
            holders = [picks[high], picks[low]]
            library = next((c for c in (*holders, *times(high)) if c in times(high) and not self._is_tiled(c)), None)
            tiled = next(filter(self._is_tiled, times(high)), None)
            if library is None or tiled is None:
                continue
            tiled_us = times(high)[tiled]  # Its step comes just after the lower end, so this holds for the whole gap.
            ends_us = [times(end)[library] for end in (low, high) if library in times(end)]
            if not min(ends_us) / EFFORT.stray < tiled_us < max(ends_us) * EFFORT.stray:
                continue
            for tokens in sorted({low + (high - low) * quarter // 4 | 1 for quarter in (1, 2, 3)} - {low, high}):
                if time.monotonic() > until and not self._ledger.timed[tokens]:
                    continue
                self._bench.measure(library, [tokens])
                ratio = times(tokens).get(library, math.inf) / tiled_us
                if any(ratio < 1 / EFFORT.cliff if self._is_tiled(c) else ratio > EFFORT.cliff for c in holders):
                    self.finals.hold_between(tokens, [*holders, library, tiled])

    def _connect(self, until: float) -> None:
        """Picks the winners, and covers the sizes between, narrowing in on each step where they differ."""
        self._picks, self._joined = self.finals.picks(), set()
        gaps = list(itertools.pairwise(sorted(self._picks)))
        resolution = EFFORT.whole_resolution if self._is_whole else EFFORT.resolution
        while gaps:
            low, high = gaps.pop()
            below, above = self._picks[low], self._picks[high]
            with contextlib.suppress(OutOfTime):  # Other gaps may need no timing.
                if barred := [t for c in (below, above) for t in self._ledger.excluded_from(c, low + 1, high - 1)]:
                    if self.finals.hold_between(barred[0], [below, above]):
                        self._picks[barred[0]] = self._first_to_tie(barred[0], [above, below])
                        gaps += (barred[0], high), (low, barred[0])
                elif below == above or high - low == 1:
                    self._joined.add((low, high))
                elif low % 2 and (high - low <= low // resolution or time.monotonic() > until):
                    self._fill(low, high)
                else:
                    # A step comes just after a round size. If it did not, halve the gap.
                    tokens = _roundest_between(low, high) if low % 2 else low + 1
                    if self.finals.hold_between(tokens, [below, above]):
                        self._picks[tokens] = self._first_to_tie(tokens, [above, below])
                        gaps += (tokens, high), (low, tokens)
        for span in filter(self._lacks_odd_check, self._spans()):
            odd, pick = span[-1] - 1, self._picks[span[0]]
            with contextlib.suppress(OutOfTime):
                if pick in self._bench.final(odd, [pick], 1):
                    self._odd_checks.add((odd, pick))

    def _fill(self, low: int, high: int) -> None:
        """Gives a gap that is not worth halving to one that has a claim at both its ends, else to who loses least."""
        ends, neighbours = (low + 1, high - 1), [self._picks[high], self._picks[low]]
        finals = [self.finals.hold_between(tokens, neighbours) for tokens in ends]
        passed = [candidate for candidate in finals[0] if candidate in finals[1]]
        claiming = [candidate for candidate in passed if all(candidate in self.finals.claims[end] for end in ends)]

        def cost(candidate: Candidate) -> float:
            loss = max(judge.lead(other, final[candidate])[0] for final in finals for other in final.values())
            return loss + EFFORT.range_cost * (candidate not in neighbours)

        stock = self._bench.incumbent
        ahead = [c for c in passed if not stock or judge.beats_in_all(finals, c, stock, EFFORT.margin)]
        if fitting := claiming or ahead:
            self._give(low, high, min(fitting, key=cost))

    def _give(self, low: int, high: int, candidate: Candidate) -> None:
        ends = (low + 1, high - 1)
        self._picks |= dict.fromkeys(ends, candidate)
        self._joined |= {(low, ends[0]), ends, (ends[1], high)}

    def _spans(self) -> Iterator[list[int]]:
        """The decided sizes, grouped into runs that one winner covers."""
        span: list[int] = []
        for tokens in sorted(self._picks):
            if span and not (self._picks[span[-1]] == self._picks[tokens] and (span[-1], tokens) in self._joined):
                yield span
                span = []
            span.append(tokens)
        if span:
            yield span

    def _lacks_odd_check(self, span: Sequence[int]) -> bool:
        """No tile divides an odd size above 1, so a winner that mishandles a partial tile fails there."""
        if self._is_whole and self._bench.incumbent:  # Its tiles are its parts', which had their own checks.
            return False
        pick = self._picks[span[0]]
        checked = [*span, *(t for t, candidate in self._odd_checks if span[0] < t < span[-1] and candidate == pick)]
        return span[-1] - span[0] > 1 and pick != self._bench.incumbent and not any(t % 2 and t > 1 for t in checked)

    def _winners(self) -> list[Winner]:
        for span in list(filter(self._lacks_odd_check, self._spans())):
            self._joined -= set(itertools.pairwise(span))
        if incumbent := self._bench.incumbent:
            for low, high in set(itertools.pairwise(sorted(self._picks))) - self._joined:
                if high - low > 1 and not any(low < tokens < high for tokens in self._bench.plan.sizes):
                    self._give(low, high, incumbent)
        winners, tuned = [], self.finals.tuned
        for span in self._spans():
            pick = self._picks[span[0]]
            latencies = {t: round(statistics.median(tuned[t][pick]), 3) for t in span if t in tuned}
            winners.append(Winner(span[0], span[-1], pick, self._ledger.spec.variants[pick.variant].source, latencies))
        return [winner for winner in winners if winner.candidate not in self._ledger.failures]
