"""Timing as an engine runs: many launches in one graph, each on weights that are not in any cache."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from kernelpick.kernels.authoring.launch import cdiv
from kernelpick.tuner.child.check import Arguments, bytes_of, copy_of

# Well under the thousand launches beyond which HIP graphs have been reported to crash.
MAX_CALLS = 128
# A cache does not evict strictly by age, so one pass of its own size leaves some lines behind.
CACHE_MULTIPLE = 4
_CYCLES_PER_US = 2500  # No GPU's clock is faster, so a wait is never shorter than meant.
_GRAPH_HOST_US = 80

Replay = Callable[[], object]
Positional = tuple[Any, ...]


class Timer:
    """Times on the CPU. A sample is the time for one call, averaged over a batch of calls."""

    mode = "eager"

    def __init__(self, cache_bytes: int, memory_bytes: int) -> None:
        self._room_bytes = memory_bytes // 4
        self.cover_bytes = CACHE_MULTIPLE * cache_bytes
        self._copies: dict[str, list[torch.Tensor]] = {}

    @property
    def cache_policy(self) -> str:
        return f"weights rotated over up to {self.cover_bytes >> 20} MiB"

    def cold_calls(self, arguments: Arguments, cold: Sequence[str], bytes_read: int) -> list[Positional]:
        """`MAX_CALLS` calls that differ only in which copy of the `cold` arguments they read."""
        names = [name for name in cold if isinstance(arguments[name], torch.Tensor)]
        fitting = self._room_bytes // max(1, bytes_of(arguments[name] for name in names))
        count = max(1, min(MAX_CALLS, fitting, cdiv(self.cover_bytes, max(1, bytes_read))))
        copies = {name: self._copies_of(name, arguments[name], count) for name in names}
        turns = ({name: held[i % count] for name, held in copies.items()} for i in range(MAX_CALLS))
        return [tuple((arguments | turn).values()) for turn in turns]

    def _copies_of(self, name: str, tensor: torch.Tensor, count: int) -> list[torch.Tensor]:
        # A family's sizes share their weights.
        held = self._copies.get(name, [])
        if held and (held[0].shape, held[0].stride(), held[0].dtype) != (tensor.shape, tensor.stride(), tensor.dtype):
            held = []
        self._copies[name] = held = held + [copy_of(tensor) for _ in range(count - len(held))]
        return held

    def drop_copies(self) -> None:
        self._copies.clear()

    def record(self, run: Callable[..., object], calls: Sequence[Positional]) -> Replay:
        return lambda: [run(*call) for call in calls]

    def sample_us(self, replay: Replay, calls: int) -> float:
        start = time.perf_counter()
        replay()
        return (time.perf_counter() - start) * 1e6 / calls

    def once_us(self, run: Callable[..., object], call: Positional) -> float:
        """Roughly what one call takes, to size a batch by."""
        return self.sample_us(self.record(run, [call]), 1)

    def synchronize(self) -> None:
        pass


class GpuTimer(Timer):
    """Times with device events: around a graph's replay, or around queued launches where graphs do not work."""

    def __init__(self, cache_bytes: int, memory_bytes: int, graphs: bool) -> None:
        super().__init__(cache_bytes, memory_bytes)
        self.mode = "graph" if graphs else "events"
        # One stream for everything: BLAS libraries set up for each stream, and cannot do so during a capture.
        torch.cuda.set_stream(torch.cuda.Stream())
        self._flush = torch.ones(self.cover_bytes // 4, dtype=torch.float32, device="cuda")
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self._pool: Any = None
        if graphs:
            # This first graph proves that graphs work, and keeps alive the memory pool that the rest share.
            self._flush[:1].add_(0)
            self._anchor = self._capture(lambda: self._flush[:1].add_(1))
            self._pool = self._anchor.pool()
            self._anchor.replay()
            if self._flush[0].item() != 2:
                raise RuntimeError("a replayed graph did not run its kernel once")

    @property
    def cache_policy(self) -> str:
        return f"{self.cover_bytes >> 20} MiB flushed before each sample, {super().cache_policy}"

    def _capture(self, work: Replay) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator at ten times the cost of a trial.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool)
        try:
            work()
        finally:
            graph.capture_end()
        return graph

    def record(self, run: Callable[..., object], calls: Sequence[Positional]) -> Replay:
        work = super().record(run, calls)
        if self.mode == "events":
            return work
        graph = self._capture(work)
        graph.replay()  # The first replay uploads the graph.
        return graph.replay

    def sample_us(self, replay: Replay, calls: int) -> float:
        start, end = self._events
        host_us = _GRAPH_HOST_US + (0 if self.mode == "graph" else 2 * super().sample_us(replay, 1))
        # The flush reads. One that wrote would leave dirty lines for the timed kernels to write back.
        self._flush.sum()
        # The device waits here while the host queues the work, so that no host time is inside the events.
        torch.cuda._sleep(int(host_us * _CYCLES_PER_US))
        start.record()
        replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / calls

    def once_us(self, run: Callable[..., object], call: Positional) -> float:
        # The plain call loads what a capture cannot. It is not the one timed: a busy host would make it look slow,
        # and the short batch that followed would bear the whole of a replay's own cost.
        run(*call)
        return super().once_us(run, call)

    def synchronize(self) -> None:
        torch.cuda.synchronize()


def cpu_cache_bytes() -> int:
    """The largest cache that Linux lists, within what a campaign can afford to rotate over."""
    sizes = (file.read_text().strip() for file in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return min(max((int(size[:-1]) << 10 for size in sizes if size.endswith("K")), default=32 << 20), 64 << 20)
