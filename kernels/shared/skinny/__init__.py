"""`x @ weight.T` for a few tokens, in one launch: the waves of a program share K, so no split needs summing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from kernelpick.core.spec.op import Param
from kernelpick.kernels.authoring.launch import cdiv
from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.shared.matmul import MAX_ROW
from kernelpick.kernels.shared.pointwise import launch_options
from kernelpick.kernels.shared.skinny.device import project_rows, project_slices

Config = Mapping[str, Any]


def by_rows(
    config: Config, rows: int, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, round_to_bf16: bool
) -> None:
    """Without the matrix units: a program takes one token and `rows` rows of the weight."""
    (n, k), block_k = weight.shape, config["block_k"]
    options = {"waves_per_eu": config["waves_per_eu"]} if "waves_per_eu" in config else {}
    project_rows(
        (cdiv(n, rows), x.shape[0], 1),
        x, weight, bias, out, x.stride(0), weight.stride(0), round_to_bf16,
        N=n, K=k, ROWS=rows, BLOCK_K=block_k, IN_FLIGHT=min(config["unroll"], cdiv(k, block_k)),
        **launch_options(config), **options,
    )  # fmt: skip


def by_slices(config: Config, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, round_to_bf16: bool) -> None:
    """On the matrix units, with a slice of K for each wave."""
    tokens, (n, k), block_m, block_n = x.shape[0], weight.shape, config["block_m"], config["block_n"]
    project_slices(
        (cdiv(n, block_n), cdiv(tokens, block_m), 1),
        x, weight, bias, out, tokens, x.stride(0), weight.stride(0), round_to_bf16,
        N=n, K=k, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=config["block_k"], SLICES=config["num_warps"],
        num_stages=config["num_stages"], **launch_options(config),
    )  # fmt: skip


def variants(
    run_rows: Callable[..., None], run_slices: Callable[..., None], n: str, k: str, rows: str, more: Mapping[str, Param]
) -> list[Variant]:
    """For an op whose sizes are named `n` and `k`, and whose parameter for a program's rows is named `rows`."""
    # Tokens are the grid's second axis, which CUDA caps.
    supports = f"backend != 'cpu' and tokens <= 65535 and max({k}, {n}) < {MAX_ROW}"
    return [
        Variant(
            "wave_rows",
            run_rows,
            space={
                rows: [1, 2, 4, 8],
                "block_k": [256, 512, 1024, 2048, 4096],
                "unroll": [1, 2, 4, 7, 14, 28],
                "num_warps": [1, 2, 4, 8],
                "waves_per_eu": Param([0, 4, 8], when="backend == 'hip'"),
                **more,
            },
            supports=supports,
            # Each token reads the weights again. Every lane gets a 16-byte load, and its loads fit in registers.
            search=(
                f"(tokens == 1 or tokens * {n} <= 8192)"
                f" and block_k >= 8 * wave_size * num_warps and (block_k < 2 * {k} or block_k <= 512)"
                f" and (unroll == 1 or block_k * cdiv(unroll, 2) < {k})"
                f" and block_k * unroll * {rows} <= 256 * wave_size * num_warps"
            ),
            replayable=True,
        ),
        Variant(
            "wave_slices",
            run_slices,
            space={
                "block_m": [16, 8],
                "block_n": [16, 8],
                "block_k": [128, 64, 256],
                "num_warps": [4, 8],
                "num_stages": [2, 3, 4, 5, 8],
                **more,
            },
            supports=f"{supports} and (backend != 'hip' or min(block_m, block_n) >= 16)",
            search=(
                f"(tokens <= block_m or tokens * {n} <= 65536) and (backend != 'hip' or num_stages <= 3)"
                " and 2 * (block_m + block_n) * block_k * num_warps * (num_stages - 1) <= lds_bytes"
                f" and num_stages <= cdiv({k}, block_k * num_warps) + 1"
            ),
            replayable=True,
        ),
    ]
