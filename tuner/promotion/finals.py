"""Who meets whom: the finals at the tuned sizes, and what each entrant may claim from a final at any size."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Iterable, Sequence

from kernelpick.core.values import Candidate
from kernelpick.tuner.effort import EFFORT
from kernelpick.tuner.family import judge
from kernelpick.tuner.family.bench import Bench
from kernelpick.tuner.family.judge import Claim, Final
from kernelpick.tuner.promotion.cover import cover

_LEAST_SAMPLE_US = 1000


class Finals:
    """`tuned` holds the final at each tuned size, and `claims` what came of the final at any size."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._ledger = bench, bench.ledger
        self._is_whole = bool(bench.plan.spec.parts)
        self.tuned: dict[int, Final] = {}
        self.claims: dict[int, dict[Candidate, Claim]] = {}
        usual = statistics.fmean(bench.plan.weights.values())
        self._weights = {tokens: max(1.0, weight / usual) for tokens, weight in bench.plan.weights.items()}

    def picks(self) -> dict[int, Candidate]:
        return cover(self.claims, self._weights)

    def rivals(self, tokens: int, judged_at: Sequence[int]) -> list[Candidate]:
        """The holder and the incumbent, and the others that stand unless they are far behind at all of `judged_at`."""
        holder, *others = self._bench.standing(tokens)
        behind = [c for c in others if all(self._bench.is_far_behind(c, size) for size in judged_at)]
        return [holder, *(c for c in others if c == self._bench.incumbent or c not in behind)]

    def close(
        self, tokens: int, among: Collection[Candidate] | None = None, factor: float = EFFORT.close
    ) -> list[Candidate]:
        """The legal candidates whose quick timing is close to the best, fastest first."""
        limit_us = factor * self._ledger.best_us(tokens)
        times = self._ledger.latencies_us(tokens).items()
        return [
            c for c, us in times if us <= limit_us and (among is None or c in among) and self._bench.is_legal(c, tokens)
        ]

    def hold(self, tokens: int, entrants: Iterable[Candidate], rounds: int) -> Final:
        bench = self._bench
        if final := bench.final(tokens, entrants, rounds):
            standing, is_tuned = bench.standing(tokens), tokens in self._weights
            # A whole layer cannot go back to the incumbent for some sizes. Once it has won one, it need only not lose.
            has_won = any(claims.keys() - {bench.incumbent} for claims in self.claims.values())
            # Nor has a table a row that stands for its engine's default, which is one of the listed kernels anyway.
            level_will_do = (has_won and self._is_whole) or bool(bench.plan.spec.listed)
            self.claims[tokens] = judge.claims(
                final, standing, bench.protected(tokens), bench.incumbent, is_tuned, level_will_do
            )
        return final

    def hold_between(self, tokens: int, entrants: Iterable[Candidate]) -> Final:
        """A short final, with the holder and the default. A whole layer has few entrants, and gets a long one."""
        rivals = self.rivals(tokens, sorted(self.tuned, key=lambda size: abs(size - tokens))[:2])[:2]
        return self.hold(tokens, [*entrants, *rivals], EFFORT.rounds if self._is_whole else EFFORT.probe_rounds)

    def hold_tuned(self, until: float) -> None:
        sizes = self._bench.sizes
        stakes = {tokens: self._bench.plan.weights[tokens] * self._ledger.best_us(tokens) for tokens in sizes}
        # Sizes that the search never reached come last, the smallest first, as do all of a whole layer's.
        for tokens in sorted(sizes, key=lambda t: t if self._is_whole or stakes[t] == math.inf else -stakes[t]):
            if tokens == sizes[0] or not self._bench.is_too_slow(tokens, 3 * EFFORT.trial_calls, until):
                self._hold_tuned(tokens, sizes)

    def _hold_tuned(self, tokens: int, sizes: Sequence[int]) -> None:
        if len(self._ledger.timed[tokens].keys() - self._bench.standing(tokens)) == 0:
            # The search did not get here, and the holder must not win unopposed.
            searched = (size for size in sorted(sizes, key=lambda size: abs(size - tokens)) if size != tokens)
            leaders = next(filter(None, map(self._ledger.latencies_us, searched)), {})
            for candidate in [*self._bench.standing(tokens), *list(leaders)[:2]]:
                self._bench.measure(candidate, [tokens])
        while True:
            finalists = [c for count, factor in EFFORT.finalists for c in self.close(tokens, factor=factor)[:count]]
            finalists += self.close(tokens, [c for size in sizes for c in self.close(size)[:1]], factor=1.5)[:3]
            finalists += self.close(tokens, self._all_rounders(sizes))
            entrants = list(dict.fromkeys([*self.rivals(tokens, [tokens]), *finalists]))
            if final := self.hold(tokens, entrants, self._rounds(tokens, entrants, len(sizes) - len(self.tuned))):
                self.tuned[tokens] = final
            if tokens in self._bench.skipped or all(candidate in final for candidate in finalists):
                return

    def _all_rounders(self, sizes: Sequence[int]) -> set[Candidate]:
        """Those that would cover the sizes in few ranges, going by the quick timings. They need lead nowhere."""
        claims = {}
        for tokens in filter(self.close, sizes):
            times, best_us = self._ledger.latencies_us(tokens), self._ledger.best_us(tokens)
            losses = {c: judge.weight_of_gains(best_us) * math.log(times[c] / best_us) for c in self.close(tokens)}
            least = min(losses.values())
            claims[tokens] = {c: Claim(loss, True) for c, loss in losses.items() if loss <= least + 2 * EFFORT.slack}
        return {c for times in (1, 3) for c in cover(claims, self._weights, times * EFFORT.range_cost).values()}

    def _rounds(self, tokens: int, entrants: Sequence[Candidate], sizes_left: int) -> int:
        """Fewer where a whole final would not fit. The noise then counts for more against a challenger."""
        times = self._ledger.latencies_us(tokens)
        round_s = 1e-6 * sum(max(times.get(candidate, 0), _LEAST_SAMPLE_US) for candidate in entrants)
        fitting = 0.5 * (self._bench.deadline - self._bench.now()) / max(1, sizes_left) / round_s
        return int(min(EFFORT.rounds, max(EFFORT.least_rounds, fitting)))
