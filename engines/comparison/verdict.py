"""Two sides' measurements, set against each other."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelpick.core.errors import InputError
from kernelpick.engines.comparison.job import Measurement
from kernelpick.engines.comparison.measuring import LONG_PROMPT, PREFILL

# Student's t for 95% of five repeats.
_COVERAGE = 2.78
# Allowances for what differs between two starts, which repeats inside one start cannot show.
_START_NOISE, _HOST_START_NOISE = 0.02, 0.05
_BUSY_SHARE = 0.8
# Limits on the difference of log-probabilities, as a share of their spread. Unrelated models differ by 1.4.
_LEAST_LIMIT, _MOST_LIMIT, _TIMES_OWN = 0.1, 0.5, 3


@dataclass(frozen=True)
class CaseResult:
    """`noise` is a share of the speed-up. The `gpu_ms` are None where no profile was taken."""

    name: str
    stock_ms: float
    tuned_ms: float
    speedup: float
    noise: float
    outcome: str
    stock_noise_ms: float
    tuned_noise_ms: float
    stock_gpu_ms: float | None
    tuned_gpu_ms: float | None
    waits_on_host: list[str]


@dataclass(frozen=True)
class PathAgreement:
    """`mean` and `largest` are absolute differences, and `relative` is the mean over the spread. None is NaN."""

    name: str
    tokens: int
    mean: float | None
    largest: float | None
    relative: float | None
    agrees: bool


@dataclass(frozen=True)
class Agreement:
    """`stock_own` is the relative difference between stock's decode and its own prefill, on the same tokens."""

    paths: list[PathAgreement]
    spread: float | None
    stock_own: float | None
    limit: float


@dataclass(frozen=True)
class Comparison:
    """`sides` has, for stock and tuned, the engine's description, profiles and routing."""

    cases: list[CaseResult]
    decode_speedup: float
    kv_cache_ratio: float | None
    agreement: Agreement
    snapshot: str | None
    taken: list[dict[str, Any]]
    left: list[dict[str, Any]]
    problems: list[str]
    warnings: list[str]
    sides: dict[str, dict[str, Any]]


def compare(stock: Measurement, tuned: Measurement) -> Comparison:
    if list(stock.times_ms) != list(tuned.times_ms):
        raise InputError("the two engines allow different lengths of context. Name a --context that fits both")
    cases = [_case(name, stock, tuned) for name in stock.times_ms]
    agreed = agreement(stock.logprobs, tuned.logprobs)
    problems = [f"{c.name} is slower: {c.speedup:.2f}x" for c in cases if c.outcome == "slower"]
    if paths := [path.name for path in agreed.paths if not path.agrees]:
        problems.append(f"the log-probabilities disagree in {', '.join(paths)}")
    before, after = (side.description["kv_cache_tokens"] for side in (stock, tuned))
    census = tuned.description["census"]
    return Comparison(
        cases=cases,
        decode_speedup=round(statistics.geometric_mean(c.speedup for c in cases if c.name in stock.logprobs), 3),
        kv_cache_ratio=round(after / before, 4) if before and after else None,
        agreement=agreed,
        snapshot=census["snapshot"],
        taken=census["taken"],
        left=census["left"],
        problems=problems,
        warnings=[side.error for side in (stock, tuned) if side.error],
        sides={"stock": _details(stock), "tuned": _details(tuned)},
    )


def _details(side: Measurement) -> dict[str, Any]:
    described = {name: value for name, value in side.description.items() if name not in ("census", "serve")}
    return described | {"start_s": side.start_s, "experts": side.experts, "profiles": side.profiles}


def _case(name: str, stock: Measurement, tuned: Measurement) -> CaseResult:
    ms, noise_ms, gpu_ms = {}, {}, {}
    for label, side in (("stock", stock), ("tuned", tuned)):
        times = side.times_ms[name]
        ms[label] = statistics.median(times)
        noise_ms[label] = _COVERAGE * statistics.stdev(times) / math.sqrt(len(times))
        gpu_ms[label] = side.profiles.get(name, {}).get("busy_ms")
    waiting = [label for label, busy in gpu_ms.items() if busy and busy < _BUSY_SHARE * ms[label]]
    noise = math.hypot(*(noise_ms[label] / ms[label] for label in ms), _HOST_START_NOISE if waiting else _START_NOISE)
    speedup = ms["stock"] / ms["tuned"]
    return CaseResult(
        name=name,
        stock_ms=round(ms["stock"], 3),
        tuned_ms=round(ms["tuned"], 3),
        speedup=round(speedup, 3),
        noise=round(noise, 3),
        outcome="faster" if speedup > 1 + noise else "slower" if speedup < 1 / (1 + noise) else "same",
        stock_noise_ms=round(noise_ms["stock"], 3),
        tuned_noise_ms=round(noise_ms["tuned"], 3),
        stock_gpu_ms=_figure(gpu_ms["stock"]),
        tuned_gpu_ms=_figure(gpu_ms["tuned"]),
        waits_on_host=waiting,
    )


def agreement(stock: Mapping[str, Sequence[float]], tuned: Mapping[str, Sequence[float]]) -> Agreement:
    """Rounding flips experts on near-ties, more so in a deep model. It does in stock too, which sets the limit."""
    whole = stock[PREFILL]
    centre = sum(whole) / len(whole)
    spread = sum(abs(value - centre) for value in whole) / len(whole) or math.nan
    decodes = (path for name, path in stock.items() if name not in (PREFILL, LONG_PROMPT))
    within = [abs(a - b) for path in decodes for a, b in zip(path, whole, strict=False)]
    own = _figure(sum(within) / len(within) / spread)
    limit = round(min(max(_LEAST_LIMIT, _TIMES_OWN * (own or 0)), _MOST_LIMIT), 4)
    paths = []
    for name, path in stock.items():
        gaps = [abs(a - b) for a, b in zip(path, tuned[name], strict=True)]
        mean = sum(gaps) / len(gaps)
        largest = _figure(max(gaps)) if math.isfinite(mean) else None
        relative = mean / spread
        paths.append(PathAgreement(name, len(gaps), _figure(mean), largest, _figure(relative), relative <= limit))
    return Agreement(paths, _figure(spread), own, limit)


def _figure(value: float | None) -> float | None:
    return round(value, 4) if value is not None and math.isfinite(value) else None
