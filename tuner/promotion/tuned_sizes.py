"""Winners for the tuned sizes alone. Nothing is timed between them."""

from __future__ import annotations

from collections.abc import Sequence

from kernelpick.tuner.promotion.ranges import Ranges


class TunedSizes(Ranges):
    def _probe(self, until: float) -> None:
        pass

    def _find_cliffs(self, until: float) -> None:
        pass

    def _connect(self, until: float) -> None:
        self._picks, self._joined = self.finals.picks(), set()

    def _lacks_odd_check(self, span: Sequence[int]) -> bool:
        return False
