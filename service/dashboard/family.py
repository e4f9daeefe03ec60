"""One family's winners: their times beside PyTorch's and the floor, and where one gives way to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelpick.core.lookup.baselines import Baseline, baseline_of
from kernelpick.core.snapshot.winners import Promotion, Winner
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Candidate, Values
from kernelpick.service.dashboard.charts import Band, Chart, Series, colour
from kernelpick.service.dashboard.index import is_edited
from kernelpick.service.dashboard.rendering import microseconds, span

Size = Mapping[str, Any]


@dataclass(frozen=True)
class WinnerRow:
    """`sizes` are the winner's tuned ones, in the form that a campaign records."""

    winner: Winner
    style: str
    edited: bool
    sizes: Sequence[Size]


@dataclass(frozen=True)
class Winners:
    """`shared` is the part of the config that all the winners agree on, so that the rows show what differs."""

    promotion: Promotion
    rows: Sequence[WinnerRow]
    shared: Mapping[str, Any]
    chart: Chart
    compared: bool
    baseline: Baseline

    def own(self, row: WinnerRow) -> dict[str, Any]:
        return {name: value for name, value in row.winner.candidate.config.items() if name not in self.shared}


def winners_of(promotion: Promotion, spec: OpSpec | None, results: Sequence[Mapping[str, Any]]) -> Winners:
    """`results` are those stored with the subject's promotions. A size counts only if it is of this very timing."""
    recorded = {(s["tokens"], s["latency_us"]): s for result in results for s in result.get("sizes", ())}
    styles = _styles([winner.candidate for winner in promotion.winners])
    rows = [
        WinnerRow(
            winner,
            styles[winner.candidate],
            is_edited(spec, winner.candidate.variant, winner.source),
            [recorded.get((n, us), {"tokens": n, "latency_us": us}) for n, us in sorted(winner.latency_us.items())],
        )
        for winner in promotion.winners
    ]
    configs = [candidate.config for candidate in styles if candidate.config]
    shared = dict(set.intersection(*(set(config.items()) for config in configs))) if len(configs) > 1 else {}
    sizes = [size for row in rows for size in row.sizes]
    ranges = [(row.winner.low, row.winner.high, row.winner.candidate) for row in rows]
    compared = any(size.get("speedup") or size.get("floor_share") for size in sizes)
    baseline = baseline_of(promotion.subject.op, results[-1] if results else None)
    return Winners(promotion, rows, shared, latency_chart(sizes, ranges), compared, baseline)


def result_chart(result: Mapping[str, Any]) -> Chart:
    ranges = [(r["low"], r["high"], Candidate(r["variant"], Values(r["config"]))) for r in result["ranges"]]
    return latency_chart(result["sizes"], ranges)


def _styles(candidates: Sequence[Candidate]) -> dict[Candidate, str]:
    return {candidate: colour(number) for number, candidate in enumerate(dict.fromkeys(candidates))}


def latency_chart(sizes: Sequence[Size], ranges: Sequence[tuple[int, int, Candidate]]) -> Chart:
    sizes = [size for size in sizes if (size["latency_us"] or 0) > 0 and size["tokens"] > 0]
    styles = _styles([candidate for _, _, candidate in ranges])

    def points(name: str, times: Mapping[int, float]) -> list[tuple[float, float, str]]:
        return [(n, us, f"{name}: {microseconds(us)} µs at tokens={n:,}") for n, us in times.items()]

    best = {size["tokens"]: size["latency_us"] for size in sizes}
    torch = {size["tokens"]: size["torch_us"] for size in sizes if size.get("torch_us")}
    floor = {size["tokens"]: size["latency_us"] * size["floor_share"] for size in sizes if size.get("floor_share")}
    series = [
        Series("PyTorch", "torch", points("PyTorch", torch)),
        Series("memory floor", "floor", points("memory floor", floor)),
        Series("winners", "best", [(n, us, "") for n, us in best.items()]),
    ]
    for low, high, candidate in ranges:
        own = {n: us for n, us in best.items() if low <= n <= high}
        series.append(Series("", styles[candidate], points(str(candidate), own), joined=False))
    bands = [Band(low - 0.5, high + 0.5, styles[c], f"{span(low, high)}: {c}") for low, high, c in ranges]
    return Chart("Latency against tokens", series, "tokens", 2, bands)
