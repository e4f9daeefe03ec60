"""The measurements, which are the same for every engine and for both sides."""

from __future__ import annotations

import itertools
import random
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelpick.core.errors import InputError
from kernelpick.engines.comparison.engine import Engine, Generation
from kernelpick.engines.comparison.job import Measurement

REPEATS = 5
PREFILL, LONG_PROMPT = "prefill", "long prompt"
# The steps around the timed ones: the prefill and the pipeline's filling, and its draining.
_LEAD_STEPS, _TAIL_STEPS = 3, 1
# Log-probabilities are compared for at least this many prompts on each path, at this many decoded positions.
_SCORED_PROMPTS, _SCORED_STEPS = 32, 2
_LONG_PROMPTS = 8
_PROFILED_STEPS, _KERNELS_KEPT = 12, 24
# A shorter pause between two launches is the device's own.
_LAUNCH_GAP_NS = 3000


@dataclass(frozen=True)
class StepCase:
    """With no decode `steps`, the prefill is what is timed."""

    name: str
    requests: int
    prompt: int
    steps: int


def measure(engine: Engine, requests: Sequence[int], found: Measurement) -> Iterator[tuple[float, str]]:
    """Fills `found`. Before each part it yields the fraction done, and what comes next."""
    length = _short_length(engine, requests) - _SCORED_STEPS - 1
    decodes = [StepCase(f"decode {size}", size, length, max(24, 64 // size)) for size in requests]
    long_decode = StepCase(f"decode 1 at {engine.context}", 1, engine.context, 48)
    prefill = StepCase(f"{PREFILL} {engine.context}", 1, engine.context, 0)
    cases = [*decodes, long_decode, prefill]

    yield 0.0, "warming up"
    for case in cases:
        engine.generate(prompts_for(engine, case.requests, case.prompt, "warm-up"), min(case.steps, 4) + 1)
    yield 0.1, "scoring log-probabilities"
    found.logprobs = score(engine, requests) | {LONG_PROMPT: _score_long_prompts(engine)}
    # Each repeat runs every case, so that a drift in clocks or load shows as noise.
    for done, (repeat, case) in enumerate(itertools.product(range(REPEATS), cases)):
        yield 0.2 + 0.7 * done / (REPEATS * len(cases)), f"timing {case.name}, repeat {repeat + 1} of {REPEATS}"
        found.times_ms.setdefault(case.name, []).append(_time_ms(engine, case, repeat))
    found.complete = True

    # Last, since a profiler slows the process for good.
    for case in [*decodes, prefill]:
        yield 0.9, f"profiling {case.name}"
        found.profiles[case.name] = _profile(engine, case)
    yield 0.98, "counting experts"
    found.experts = _experts(engine, requests, length)


def _short_length(engine: Engine, requests: Sequence[int]) -> int:
    """Such that all the scored prompts make one batch as large as the long prefill."""
    return min(max(engine.context // max(*requests, _SCORED_PROMPTS), 8), 64)


def prompts_for(engine: Engine, count: int, length: int, seed: object) -> list[list[int]]:
    draw = random.Random(f"{seed} {count} {length}")
    ordinary = range(engine.vocabulary // 16, engine.vocabulary * 3 // 4)  # Special tokens lie at the ends.
    return [draw.choices(ordinary, k=length) for _ in range(count)]


def _time_ms(engine: Engine, case: StepCase, repeat: int) -> float:
    prompts = prompts_for(engine, case.requests, case.prompt, repeat)
    if not case.steps:
        return engine.generate(prompts, 1).steps[0][0] * 1e3
    return decode_ms(engine.generate(prompts, _LEAD_STEPS + case.steps + _TAIL_STEPS), case.requests)


def decode_ms(generation: Generation, requests: int) -> float:
    """The mean step, over the first stretch in which every request was decoding."""
    stretches = itertools.groupby(generation.steps, key=lambda step: step[1] == requests)
    ends = next(([end for end, _ in steps] for is_full, steps in stretches if is_full), [])
    ends = ends[_LEAD_STEPS - 1 : -_TAIL_STEPS]
    if len(ends) < 2:
        raise InputError(
            f"the engine does not decode {requests} requests at once. Give it a larger KV cache or batch, "
            "or name smaller --requests"
        )
    return (ends[-1] - ends[0]) / (len(ends) - 1) * 1e3


def score(engine: Engine, requests: Sequence[int], least: int = _SCORED_PROMPTS) -> dict[str, list[float]]:
    """The log-probabilities of the same tokens in one prefill, and in decode batches of each size."""
    needed = {size: -(-least // size) * size for size in requests}
    drawn = prompts_for(engine, max(needed.values()), _short_length(engine, requests) - _SCORED_STEPS, "score")
    prompts, tokens = [row[:-1] for row in drawn], [row[-1] for row in drawn]
    whole = engine.prompt_logprobs([row + row[-1:] * _SCORED_STEPS for row in drawn], _SCORED_STEPS)
    paths = {PREFILL: [value for row in whole for value in row]}
    for size, count in needed.items():
        paths[f"decode {size}"] = [
            value
            for at in range(0, count, size)
            for row in engine.repeat_logprobs(prompts[at : at + size], tokens[at : at + size], _SCORED_STEPS + 1)
            for value in row[1:]  # The first comes from the prefill.
        ]
    return paths


def _score_long_prompts(engine: Engine) -> list[float]:
    """Each runs alone, as in the timed prefill, whose attention may have other winners than a batch of short ones."""
    drawn = prompts_for(engine, _LONG_PROMPTS, engine.context + 1, "score")
    return [value for row in drawn for value in engine.repeat_logprobs([row[:-1]], row[-1:], _SCORED_STEPS + 1)[0]]


def _profile(engine: Engine, case: StepCase) -> dict[str, Any]:
    # After a prompt of one token, every step is a decode step.
    length, steps = (1, _PROFILED_STEPS) if case.steps else (case.prompt, 1)
    prompts = prompts_for(engine, case.requests, length, "profile")
    engine.generate(prompts, min(steps, 2))
    return summarise(engine.profile(prompts, steps), steps)


def summarise(launches: Sequence[tuple[str, int, int]], steps: int) -> dict[str, Any]:
    """Launches may overlap, so `busy_ms` may be less than the kernels' sum."""
    spent_ns: Counter[str] = Counter()
    calls = Counter(name for name, _, _ in launches)
    busy_ns, reached, pauses_ns = 0, -_LAUNCH_GAP_NS, []
    for name, start, duration in sorted(launches, key=lambda launch: launch[1]):
        spent_ns[name] += duration
        end = max(start + duration, reached)
        busy_ns += end - (reached if start < reached + _LAUNCH_GAP_NS else start)
        if 0 <= start - reached < _LAUNCH_GAP_NS:
            pauses_ns.append(start - reached)
        reached = end
    return {
        "busy_ms": busy_ns / steps / 1e6 or None,
        "launches": round(len(launches) / steps),
        "pause_us": statistics.median(pauses_ns) / 1e3 if pauses_ns else None,
        "kernels": [
            {"name": name, "us": round(total / steps / 1e3, 1), "launches": round(calls[name] / steps, 1)}
            for name, total in spent_ns.most_common(_KERNELS_KEPT)
        ],
    }


def _experts(engine: Engine, requests: Sequence[int], length: int) -> dict[str, Any] | None:
    """How many experts a layer reads for a batch of tokens that the model itself generated."""
    prompts = prompts_for(engine, max(requests), max(length - 8, 1), "experts")
    generated = engine.generate(prompts, 8).tokens
    routes = engine.routes([prompt + more for prompt, more in zip(prompts, generated, strict=True)])
    if routes is None:
        return None
    layers = routes["chosen"]
    touched = {
        str(size): round(statistics.fmean(len({e for row in layer[:size] for e in row}) for layer in layers), 1)
        for size in requests
    }
    return {"total": routes["total"], "top_k": len(layers[0][0]), "touched": touched}
