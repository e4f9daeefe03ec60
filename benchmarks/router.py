"""`kernels.router_projection` against `F.linear(x, w).float()` and the read floor, on cold weights.

It uses whatever the default resolver serves: the shipped winners, or those at `KERNELPICK_SOURCE`.
"""

from __future__ import annotations

import argparse
import functools

import torch
from torch.nn import functional

from benchmarks.goals import Goals
from benchmarks.judge import check, cold_copies, require_gpu, side_by_side
from kernelpick import kernels
from kernelpick.kernels.ops.router_projection import OP
from kernelpick.tuner.child import floor

TOKENS = (1, 2, 3, 4, 8, 12, 16, 25, 32, 64, 100, 128, 200, 256, 300, 500, 777, 1500, 4096, 8000)
KIMI_K3 = (7168, 896)
NOISE = 0.02


def peer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, weight).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=KIMI_K3[0])
    parser.add_argument("--experts", type=int, default=KIMI_K3[1])
    options = parser.parse_args()
    require_gpu()
    family = OP.spec.family({"hidden": options.hidden, "experts": options.experts})
    weights = cold_copies(OP.inputs({**family, "tokens": 1}, kernels.Inputs("cuda"))["weight"])
    laps = max(1, 200 // len(weights))

    tiles = [(block, warps) for block in (512, 1024, 2048, 4096, 8192) for warps in (2, 4, 8) if block >= 128 * warps]
    words = cold_copies(floor.words_like(weights[0].nbytes, "cuda"))
    floor_us = min(side_by_side(dict(enumerate(floor.readers("cuda", tiles))), words, laps).values())
    print(f"read floor {floor_us:.2f} us\ntokens  PyTorch us  ours us  speed-up  over floor")

    speedups, over_floor = {}, {}
    for tokens in TOKENS:
        x = kernels.Inputs("cuda", tokens).normal((tokens, options.hidden), torch.bfloat16)
        contenders = {"peer": functools.partial(peer, x), "ours": functools.partial(kernels.router_projection, x)}
        wanted = OP.reference(x=x, weight=weights[0])["out"]
        for name, run in contenders.items():
            check(f"{name} at {tokens} tokens", OP.tolerance(family), run(weights[0]), wanted)
        times = side_by_side(contenders, weights, laps)
        speedups[tokens], over_floor[tokens] = times["peer"] / times["ours"], times["ours"] / floor_us
        print(f"{tokens:6}{times['peer']:12.2f}{times['ours']:9.2f}{speedups[tokens]:9.2f}x{over_floor[tokens]:11.2f}x")

    goals = Goals()
    if (options.hidden, options.experts) == KIMI_K3:
        goals.at_least("speed-up at 1 token", speedups[1], 1.9)
        goals.at_most("time over the floor at 1 token", over_floor[1], 1.1)
        goals.at_least("speed-up at 8 tokens", speedups[8], 1.5)
        goals.at_least("speed-up at 16 tokens", speedups[16], 1.5)
    goals.at_least("least speed-up", min(speedups.values()), 1 - NOISE)
    goals.exit()


if __name__ == "__main__":
    main()
