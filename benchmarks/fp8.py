"""`kernels.fp8_gemm` against vLLM 0.26's DeepGEMM, CUTLASS and Triton kernels and the read floor, on cold weights.

Each starts from bf16, so its quantisation is timed. Ours is whatever the default resolver serves: the shipped winners
of the campaign `fp8-linear`, unless `KERNELPICK_SOURCE` names others. DeepGEMM needs `CUDA_HOME`.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.goals import Goals
from benchmarks.judge import check, cold_copies, require_gpu, side_by_side
from kernelpick import kernels
from kernelpick.core.values import spell
from kernelpick.kernels.ops.fp8_gemm import OP
from kernelpick.kernels.runtime import dispatch
from kernelpick.tuner.child import floor

SHAPES = ((2112, 7168), (7168, 2048), (10240, 5120), (5120, 25600))
TOKENS = (1, 4, 16, 128, 1024, 4096)
Weights = tuple[Tensor, Tensor]


def contenders() -> dict[str, Callable[[Tensor, Weights], Tensor]]:
    """All with power-of-two scales for x, so that one reference checks them."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils import deep_gemm

    quantize = functools.partial(fp8_utils.per_token_group_quant_fp8, group_size=128, use_ue8m0=True)

    def with_deep_gemm(x: Tensor, weights: Weights) -> Tensor:
        out = x.new_empty(len(x), len(weights[0]))
        quantized = quantize(x, column_major_scales=True, tma_aligned_scales=True)
        deep_gemm.fp8_gemm_nt(quantized, weights, out, is_deep_gemm_e8m0_used=True)
        return out

    def with_cutlass(x: Tensor, weights: Weights) -> Tensor:
        values, scales = quantize(x, column_major_scales=True)
        return _custom_ops.cutlass_scaled_mm(values, weights[0].T, scales, weights[1].T, torch.bfloat16)

    def with_triton(x: Tensor, weights: Weights) -> Tensor:
        values, scales = quantize(x)
        return fp8_utils.w8a8_triton_block_scaled_mm(values, weights[0], scales, weights[1], [128, 128], torch.bfloat16)

    found = {"DeepGEMM": with_deep_gemm} if deep_gemm.is_deep_gemm_supported() else {}
    ours = lambda x, weights: kernels.fp8_gemm(x, *weights, pow2_scales=True)  # noqa: E731
    return found | {"CUTLASS": with_cutlass, "Triton": with_triton, "ours": ours}


def measure(n: int, k: int, sizes: list[int], timed: bool) -> dict[int, dict[str, float]]:
    family, runs, times = OP.spec.family({"n": n, "k": k, "x_scale": "pow2"}), contenders(), {}
    given = OP.inputs({**family, "tokens": 1}, kernels.Inputs("cuda"))
    weights = [(weight, given["weight_scale"].clone()) for weight in cold_copies(given["weight"])]
    if timed:
        words = cold_copies(floor.words_like(n * k, "cuda"))
        floor_us = min(side_by_side(dict(enumerate(floor.readers("cuda"))), words, laps=4).values())
        print(f"\n{n} x {k}: read floor {floor_us:.1f} us\ntokens{''.join(f'{name:>10}' for name in runs)}  of floor")
    for tokens in sizes:
        shape = {**family, "tokens": tokens}
        x = OP.inputs({**shape, "n": 1}, kernels.Inputs("cuda", tokens))["x"]
        wanted = OP.reference(**given | {"x": x})["out"]
        for name, run in runs.items():
            check(f"{name} at {tokens} tokens", OP.tolerance(shape), run(x, weights[0]), wanted)
        if timed:
            calls = {name: functools.partial(run, x) for name, run in runs.items()}
            own = times[tokens] = side_by_side(calls, weights, laps=4 if tokens <= 128 else 1)
            choice, row = dispatch.choice_for(OP, 0, shape), "".join(f"{us:10.1f}" for us in own.values())
            print(
                f"{tokens:6}{row}{floor_us / own['ours']:10.0%}  {choice.match} {choice.variant} {spell(choice.config)}"
            )
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("N", "K"))
    parser.add_argument("--check-only", action="store_true", help="time nothing, which still fills the compile caches")
    options = parser.parse_args()
    require_gpu()
    tables = [measure(n, k, options.tokens, not options.check_only) for n, k in options.shape or SHAPES]
    goals, rows = Goals(), [(tokens, times) for table in tables for tokens, times in table.items()]
    if rows and "DeepGEMM" not in rows[0][1]:
        print("DeepGEMM is off here, so the first goal is not judged")
    elif few := [times for tokens, times in rows if tokens <= 16]:
        gains = [min(us for name, us in times.items() if name != "ours") / times["ours"] for times in few]
        goals.at_least("over the fastest peer, up to 16 tokens", statistics.geometric_mean(gains), 1.2)
    if rows:
        gains = [times["Triton"] / times["ours"] for _, times in rows]
        goals.at_least("over vLLM's Triton kernel", statistics.geometric_mean(gains), 1.8)
    goals.exit()


if __name__ == "__main__":
    main()
