"""The benchmarks' own clock. It shares no code with the tuner's, so the tuner is not its own judge."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from kernelpick.core.values import spell
from kernelpick.kernels import Tolerance
from kernelpick.kernels.runtime import hardware

Name = TypeVar("Name", bound=Hashable)
Turn = TypeVar("Turn")
REPLAYS = 21


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    target = hardware.target_of(0)
    print(f"{torch.cuda.get_device_name()} ({target}), {spell(hardware.toolchain_for(target))}")


def cold_count(nbytes: int) -> int:
    """Enough copies that going round them all passes five times the last-level cache."""
    return 5 * hardware.cache_bytes_of(0) // nbytes + 2


def cold_copies(weight: torch.Tensor) -> list[torch.Tensor]:
    return [weight.clone() for _ in range(cold_count(weight.nbytes))]


def check(what: str, tolerance: Tolerance, out: torch.Tensor, wanted: torch.Tensor) -> None:
    if problem := tolerance.compare(out, wanted).problem:
        raise SystemExit(f"{what} {problem}")


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the sizes of its first call alone, which is `torch.compile` at its fastest."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def side_by_side(
    contenders: Mapping[Name, Callable[[Turn], object]], weights: Sequence[Turn], laps: int = 1
) -> dict[Name, float]:
    """Microseconds a call: the median of interleaved replays of one graph that goes `laps` times round `weights`."""
    graphs, stream = {}, torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for name, run in contenders.items():
            for weight in weights:
                run(weight)
            graphs[name] = torch.cuda.CUDAGraph()
            graphs[name].capture_begin()
            for weight in list(weights) * laps:
                run(weight)
            graphs[name].capture_end()
        events: dict[Name, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in graphs}
        for _ in range(REPLAYS + 1):
            for name, graph in graphs.items():
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                start.record()
                graph.replay()
                end.record()
                events[name].append((start, end))
    torch.cuda.synchronize()
    calls = len(weights) * laps
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs[1:]) * 1e3 / calls
        for name, pairs in events.items()
    }
