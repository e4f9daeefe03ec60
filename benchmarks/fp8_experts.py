"""Qwen3.5-35B-A3B's experts with their routing, in bf16 and block FP8: vLLM's Triton backend against our stages.

Ours is whatever the default resolver serves: the shipped winners of the campaign `vllm-qwen-fp8`, unless
`KERNELPICK_SOURCE` names others. `served` is the side that the plugin would run. Leave `VLLM_USE_DEEP_GEMM` unset.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.goals import Goals
from benchmarks.judge import check, cold_copies, require_gpu, side_by_side
from kernelpick import kernels
from kernelpick.engines.plugin.ops.stored_experts import Routed, route_and_run
from kernelpick.engines.vllm.ops.stored_experts import OP
from kernelpick.engines.vllm.releases import setting
from kernelpick.kernels.runtime import dispatch
from kernelpick.tuner.child import floor

SIZES = {"model_dim": 2048, "inter_dim": 512, "experts": 256, "top_k": 8, "softmax_topk": True}
TOKENS = (1, 4, 16, 64, 256)
GOALS = {1: 1.25, 4: 1.1}
NOISE = 0.02
# Going round this many routings, a call's experts are not those that the last ones left in the cache.
ROUTINGS = 32


def measure(dtype: str, tokens: int) -> tuple[dict[str, float], str]:
    """The times, and the side that is served."""
    from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

    from kernelpick.engines.vllm.ops import stock_fp8

    rule = "pow2" if dtype != "bf16" and is_deep_gemm_e8m0_used() else "exact"
    shape = OP.spec.shape(SIZES | setting() | {"tokens": tokens, "dtype": dtype, "x_scale": rule})
    new = kernels.Inputs("cuda", tokens)
    given = OP.inputs(shape, new)
    call, wanted = Routed(*list(given.values())[:-1]), OP.reference(**given)["out"]
    sides = {"vLLM": stock_fp8.experts, "ours": route_and_run}
    for name, run in sides.items():
        check(f"{name} in {dtype} at {tokens} tokens", OP.tolerance(shape), run(call, False), wanted)

    def routed(run: Callable[[Routed, bool], Tensor], logits: Tensor) -> None:
        run(call._replace(logits=logits), True)

    turns = [new.normal((tokens, SIZES["experts"]), torch.bfloat16) for _ in range(ROUTINGS)]
    times = side_by_side({name: functools.partial(routed, run) for name, run in sides.items()}, turns)
    active = sum(len(logits.topk(SIZES["top_k"]).indices.unique()) for logits in turns) / ROUTINGS
    words = cold_copies(floor.words_like(round(active * (call.gate_up[0].nbytes + call.down[0].nbytes)), "cuda"))
    times["floor"] = min(side_by_side(dict(enumerate(floor.readers("cuda"))), words).values())
    return times, "vLLM" if dispatch.choice_for(OP, 0, shape).variant == OP.incumbent else "ours"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    options = parser.parse_args()
    require_gpu()
    goals = Goals()
    for dtype in ("bf16", "e4m3fn"):
        rows = {tokens: measure(dtype, tokens) for tokens in options.tokens}
        print(f"\n{dtype}\ntokens  floor us  vLLM us  ours us  speed-up  served")
        for tokens, (times, served) in rows.items():
            figures = f"{times['floor']:10.1f}{times['vLLM']:9.1f}{times['ours']:9.1f}"
            print(f"{tokens:6}{figures}{times['vLLM'] / times['ours']:9.2f}x{served:>8}")
        for tokens, (times, served) in rows.items():
            goals.at_least(
                f"{dtype} as served at {tokens}", times["vLLM"] / times[served], GOALS.get(tokens, 1 - NOISE)
            )
    goals.exit()


if __name__ == "__main__":
    main()
