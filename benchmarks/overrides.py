"""What an override adds to a launch's host time: for a small kernel in three forms, and vLLM's attention if installed.

Without a GPU, Triton binds the arguments as for an H100, and launches a kernel that does nothing.
"""

from __future__ import annotations

import functools
import importlib.util
import logging
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl

from benchmarks.goals import Goals
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.spec.fields import family_of
from kernelpick.engines.decorator.definition import layers
from kernelpick.engines.launches.declared import Declared, completed
from kernelpick.engines.launches.kernel import TritonKernel
from kernelpick.engines.launches.overridden import OverriddenKernel, attach, twin_of
from kernelpick.engines.launches.shipped import SHIPPED
from kernelpick.kernels.runtime import dispatch, hardware
from kernelpick.tuner.child.compiler import use_offline_driver

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CALLS, LAPS = 200, 300


@triton.jit
def scale(x, out, n_elements, factor, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, tl.load(x + places, mask=places < n_elements) * factor, mask=places < n_elements)


def small() -> None:
    x = torch.ones(256, device=DEVICE)
    scale[(2,)](x, x.clone(), 256, 2.0, BLOCK=128)


def grid_function() -> None:
    x = torch.ones(256, device=DEVICE)
    scale[lambda named: (256 // named["BLOCK"],)](x, x.clone(), 256, 2.0, BLOCK=128)


CONFIGS = [triton.Config({"BLOCK": block}) for block in (128, 256)]
tuned_scale = triton.autotune(CONFIGS, ["n_elements"], do_bench=lambda call, quantiles: [1.0])(scale)


def autotuned() -> None:
    x = torch.ones(256, device=DEVICE)
    tuned_scale[lambda named: (256 // named["BLOCK"],)](x, x.clone(), 256, 2.0)


def attention() -> None:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    query, cache = (torch.ones(size, dtype=torch.bfloat16, device=DEVICE) for size in ((8, 8, 64), (4, 16, 1, 64)))
    starts, lengths, table = (torch.tensor(v, dtype=torch.int32, device=DEVICE) for v in ([0, 8], [8], [[0, 1, 2, 3]]))
    one = torch.ones(1, 1, device=DEVICE)
    unified_attention(
        query, cache, cache, query.clone(), starts, 8, lengths, 8, 0.1, True, (-1, -1), table, 0, None, one, one
    )


def host_us(sides: dict[str, Callable[[], object]]) -> dict[str, float]:
    best = dict.fromkeys(sides, float("inf"))
    for _ in range(LAPS):
        for name, launch in sides.items():
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                launch()
            best[name] = min(best[name], (time.perf_counter() - start) * 1e6 / CALLS)
    return best


def added_us(call: Callable[[], None]) -> float:
    with mock.patch.object(triton.KernelInterface, "__getitem__", autospec=True) as subscript:
        call()
    (layer, grid), (args, kwargs) = subscript.call_args.args, subscript.return_value.call_args
    kernel = TritonKernel.around(layer, sys.modules[list(layers(layer))[-1].__module__])
    tiles = next((own for own in SHIPPED if own.kernel == kernel.dotted and own.is_for(kernel.source)), None)
    named, target = kernel.named(args, kwargs), hardware.target_of(0 if DEVICE == "cuda" else -1)
    declared = Declared(kernel, completed(kernel, tiles, named))
    spec = declared.spec("")
    family = spec.family(family_of(declared.shape(named, kernel.grid(grid, named))))
    winner = Winner(1, 10**6, list(spec.variants.values())[-1].complete({}, target), declared.source, {})
    subject = Subject(spec.name, family, target, hardware.toolchain_for(target))
    dispatch.use_snapshot(Snapshot([spec], [Promotion(subject, [winner])]))
    override = OverriddenKernel(declared, logging.getLogger("kernelpick"))

    def launch(own: Any) -> None:
        own[grid](*args, **kwargs)

    sides = {"plain": layer, "overridden": attach(twin_of(layer), override)}
    times = host_us({name: functools.partial(launch, own) for name, own in sides.items()})
    if not override.served:
        sys.exit(f"error: {kernel.dotted} did not get its winner")
    print(f"{kernel.attribute}, {len(named)} arguments: {times['plain']:.2f} us, overridden {times['overridden']:.2f}")
    return times["overridden"] - times["plain"]


def compile_nothing(function: Any, key: str, signature: object, device: int, *others: object) -> object:
    idle = SimpleNamespace(launch_metadata=lambda *_: None, run=lambda *_: None, function=0, packed_metadata=0)
    return function.device_caches[device][0].setdefault(key, idle)


def main() -> None:
    goals, calls = Goals(), [small, grid_function, autotuned]
    if importlib.util.find_spec("vllm"):
        importlib.import_module("vllm.triton_utils")  # While Triton still has its own driver, which this looks for.
        calls.append(attention)
    if DEVICE == "cpu":
        use_offline_driver(parse_target("h100"), 0)
        triton.JITFunction._do_compile = compile_nothing
    for call in calls:
        goals.at_most(f"microseconds added to a launch, {call.__name__}", added_us(call), 3)
    goals.exit()


if __name__ == "__main__":
    main()
