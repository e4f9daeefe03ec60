"""The MXFP4 mixture of experts against `triton_kernels`, on cold weights: stage 2 alone, and gpt-oss-120b's layer.

Each call in a graph has its own copy of the weights and its own routing, the same for every contender.
It uses whatever the default resolver serves: the shipped winners, or those at `KERNELPICK_SOURCE`.
"""

from __future__ import annotations

import argparse
import copy
import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import ogs
from benchmarks.goals import Goals
from benchmarks.judge import check, cold_count, require_gpu, side_by_side
from kernelpick import kernels
from kernelpick.kernels import Mxfp4Weights, Tolerance
from kernelpick.kernels.shared.activation import activate
from kernelpick.tuner.child import floor

EXPERTS, TOP_K = 128, 4
DECODE, PREFILL = [2**power for power in range(8)], [1024, 4096]
# The peer rounds each slot, and the layer's routing weights, to bf16.
TOLERANCE = Tolerance(worst=2**-4, rms=2**-7)


class Projection:
    """Random weights in gpt-oss's checkpoint format, with `copies` of them in each side's own layout."""

    def __init__(self, stage: int, n: int, k: int, copies: int) -> None:
        new = kernels.Inputs("cuda", stage)
        self.w = new.integers((EXPERTS, n, k // 2), torch.uint8, 0, 256)
        self.scale = new.integers((EXPERTS, n, k // 32), torch.uint8, 118, 123)
        self.bias = new.normal((EXPERTS, n), torch.float32, std=0.5)
        ours = Mxfp4Weights.from_gpt_oss(self.w.view(EXPERTS, n, -1, 16), self.scale, stage=stage, top_k=TOP_K)
        self.ours, self.theirs = (
            [copy.deepcopy(weights) for _ in range(copies)] for weights in (ours, ogs.Weights.of(self.w, self.scale))
        )

    def exact(self, rows: Tensor, ids: Tensor) -> Tensor:
        """fp32 `[tokens, top_k, n]` for `rows [tokens, top_k, k]`."""
        result = self.bias[ids.long()]
        for e in ids.unique().tolist():
            dense = Mxfp4Weights.from_plain(self.w[e, None], self.scale[e, None], layout="plain").dequantize()[0]
            result[ids == e] += rows[ids == e].float() @ dense.T
        return result


def with_flags(run: Callable[[int], Tensor]) -> dict[str, Callable[[int], Tensor]]:
    return {name: ogs.flags(name)(run) for name in ogs.FLAGS}


def time_stage2(down: Projection, words: Tensor, tokens: int) -> tuple[float, float, float, float]:
    """The mean of active experts, and the times of the floor, the peer and ours."""
    new, turns, k = kernels.Inputs("cuda", tokens), range(len(down.ours)), down.ours[0].shape[2]
    a = new.normal((tokens, TOP_K, k), torch.bfloat16)
    routings = [ogs.Routing(new.normal((tokens, EXPERTS), torch.float32), TOP_K) for _ in turns]
    sortings = [kernels.moe_sort(routing.ids.int(), EXPERTS) for routing in routings]
    # Only the first turn's output is checked, and one input for all turns keeps it as warm for the peer as for us.
    by_expert = a.flatten(0, 1)[routings[0].order]

    def ours(turn: int) -> Tensor:
        sorting = sortings[turn]
        return kernels.moe_stage2(a, down.ours[turn], sorting.topk_ids, routings[turn].weights, down.bias, sorting)

    contenders = {
        "ours": ours,
        **with_flags(lambda turn: ogs.stage2(by_expert, down.theirs[turn], down.bias, routings[turn])),
    }
    wanted = (down.exact(a, routings[0].ids) * routings[0].weights[..., None]).sum(1)
    for name, run in contenders.items():
        check(f"{name} at {tokens} tokens", TOLERANCE, run(0), wanted)

    active = [len(routing.ids.unique()) for routing in routings]
    each = (down.w[0].nbytes + down.scale[0].nbytes) // 4
    readers = floor.readers("cuda", [(1024, 4), (2048, 4), (4096, 8), (8192, 8)])

    def read(reader: Callable[[Tensor], object], turn: int) -> None:
        reader(words[turn, : active[turn] * each])

    reads = {place: functools.partial(read, reader) for place, reader in enumerate(readers)}
    times = side_by_side(contenders | reads, turns, laps=max(1, 8 // tokens))
    return statistics.fmean(active), min(map(times.get, reads)), min(map(times.get, ogs.FLAGS)), times["ours"]


def stage2(goals: Goals) -> None:
    down = Projection(2, 3072, 3072, cold_count(TOP_K * 3072 * 3072 // 2))
    words = floor.words_like(len(down.ours) * (down.w.nbytes + down.scale.nbytes), "cuda").view(len(down.ours), -1)
    print(f"stage 2, 3072 x 3072, layout {down.ours[0].layout}\ntokens  active  floor us  peer us  ours us  speed-up")
    speedups, over_bound = {}, {}
    for tokens in DECODE + PREFILL:
        active, floor_us, peer_us, our_us = time_stage2(down, words, tokens)
        speedups[tokens], over_bound[tokens] = peer_us / our_us, our_us / (1.2 * floor_us + 4)
        print(f"{tokens:6}{active:8.1f}{floor_us:10.1f}{peer_us:9.1f}{our_us:9.1f}{speedups[tokens]:9.2f}x", flush=True)
    goals.at_least("least speed-up, 1 to 128 tokens", min(map(speedups.get, DECODE)), 1.0)
    goals.at_least("their geometric mean", statistics.geometric_mean(map(speedups.get, DECODE)), 1.5)
    goals.at_most("time over 1.2 floors plus 4 us, at worst", max(map(over_bound.get, DECODE)), 1.0)
    goals.at_most("time over the peer's at 1024 and 4096 tokens", 1 / min(map(speedups.get, PREFILL)), 1.15)


def time_layer(gate_up: Projection, down: Projection, tokens: int, skewed: bool) -> tuple[float, float]:
    new, turns, hidden = kernels.Inputs("cuda", tokens), range(len(down.ours)), down.ours[0].shape[1]
    xs = [new.normal((tokens, hidden), torch.bfloat16) for _ in turns]
    routers = [new.normal((EXPERTS, hidden), torch.bfloat16, std=hidden**-0.5) for _ in turns]
    ranks = 1 + torch.randperm(EXPERTS, generator=new.generator, device="cuda")
    bias = (-ranks.log() * skewed).bfloat16()

    def ours(turn: int) -> Tensor:
        return kernels.moe_layer(
            xs[turn], routers[turn], gate_up.ours[turn], down.ours[turn], TOP_K,
            router_bias=bias, gate_up_bias=gate_up.bias, down_bias=down.bias,
            routing="skewed" if skewed else "uniform",
        )  # fmt: skip

    def theirs(turn: int) -> Tensor:
        routing = ogs.Routing(functional.linear(xs[turn], routers[turn], bias), TOP_K)
        return ogs.stage2(
            ogs.stage1(xs[turn], gate_up.theirs[turn], gate_up.bias, routing), down.theirs[turn], down.bias, routing
        )

    def exact(ids: Tensor, weights: Tensor) -> Tensor:
        h = gate_up.exact(xs[0][:, None].expand(-1, TOP_K, -1), ids)
        return (
            down.exact(activate("gpt_oss", h[..., 0::2], h[..., 1::2], 7.0).bfloat16(), ids) * weights[..., None]
        ).sum(1)

    # The peer's logits are bf16, so in a near tie it takes another expert. Each side is held to its own routing.
    logits, ids = (xs[0].double() @ routers[0].double().T + bias).topk(TOP_K)
    check(f"ours at {tokens} tokens", TOLERANCE, ours(0), exact(ids, logits.softmax(1)))
    routing = ogs.Routing(functional.linear(xs[0], routers[0], bias), TOP_K)
    check(f"the peer at {tokens} tokens", TOLERANCE, theirs(0), exact(routing.ids, routing.weights))
    times = side_by_side({"ours": ours, **with_flags(theirs)}, turns, laps=max(1, 8 // tokens))
    return min(map(times.get, ogs.FLAGS)), times["ours"]


def layer(goals: Goals) -> None:
    copies = cold_count(TOP_K * 3 * 2880 * 2880 // 2)
    gate_up, down = Projection(1, 5760, 2880, copies), Projection(2, 2880, 2880, copies)
    print(f"layouts {gate_up.ours[0].layout} and {down.ours[0].layout}")
    for skewed in (False, True):
        print(f"gpt-oss-120b's layer, {'skewed' if skewed else 'uniform'} routing\ntokens  peer us  ours us  speed-up")
        speedups = []
        for tokens in DECODE:
            peer_us, our_us = time_layer(gate_up, down, tokens, skewed)
            speedups.append(peer_us / our_us)
            print(f"{tokens:6}{peer_us:9.1f}{our_us:9.1f}{speedups[-1]:9.2f}x", flush=True)
        if skewed:
            print(f"geometric mean: {statistics.geometric_mean(speedups):.3f}")
        else:
            goals.at_least("geometric mean", statistics.geometric_mean(speedups), 1.3)


def main() -> None:
    parts = {"stage2": stage2, "layer": layer}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=list(parts))
    only = parser.parse_args().only
    require_gpu()
    goals = Goals()
    for name, part in parts.items():
        if only in (None, name):
            part(goals)
            torch.cuda.empty_cache()
    goals.exit()


if __name__ == "__main__":
    main()
