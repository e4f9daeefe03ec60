"""Ranges for a recorded launch, which can be made only at the sizes that the program made it at."""

from __future__ import annotations

import contextlib
import itertools

from kernelpick.core.spec.checks import RETILED
from kernelpick.core.values import Candidate
from kernelpick.tuner.effort import EFFORT
from kernelpick.tuner.executors.process import OutOfTime
from kernelpick.tuner.family import judge
from kernelpick.tuner.promotion.tuned_sizes import TunedSizes


class RecordedRanges(TunedSizes):
    """A gap goes to a neighbour's winner that beat the stock launch at both its ends, and a wide one only by far."""

    def _connect(self, until: float) -> None:
        super()._connect(until)
        for low, high in itertools.pairwise(sorted(self._picks)):
            if high - low == 1:
                self._joined.add((low, high))
            else:
                with contextlib.suppress(OutOfTime):
                    if proven := self._proven(low, high):
                        self._give(low, high, proven)

    def _proven(self, low: int, high: int) -> Candidate | None:
        stock = self._bench.incumbent
        neighbours = [c for c in dict.fromkeys([self._picks[high], self._picks[low]]) if c != stock]
        if not (stock and (neighbours := list(filter(self._handles_partial_tiles, neighbours)))):
            return None
        finals = [self._bench.final(tokens, neighbours, EFFORT.probe_rounds) for tokens in (low, high)]
        margin = EFFORT.margin if high <= EFFORT.narrow_recorded_gap * low else EFFORT.wide_gap_margin
        ahead = [c for c in neighbours if judge.beats_in_all(finals, c, stock, margin)]
        return max(ahead, key=lambda c: sum(judge.lead(f[c], f[stock])[0] for f in finals), default=None)

    def _handles_partial_tiles(self, candidate: Candidate) -> bool:
        """Other tiles go beyond the recorded sizes only after passing at an odd one, which no tile divides."""
        odd = [tokens for tokens in self._bench.sizes if tokens % 2 and tokens > 1][-1:]
        return candidate.variant != RETILED or any(candidate in self._bench.final(t, [candidate], 1) for t in odd)
