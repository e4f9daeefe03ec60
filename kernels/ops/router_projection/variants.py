"""The router projection's variants and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from kernelpick.core.spec.op import Default, Param
from kernelpick.kernels.authoring.launch import cdiv
from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.ops.router_projection.device import project_rows, project_slices
from kernelpick.kernels.shared import matmul
from kernelpick.kernels.shared.aiter import dense

Config = Mapping[str, Any]


def _wave_rows(config: Config, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> None:
    experts, hidden = weight.shape
    rows, block_k = config["experts_per_wave"], config["block_k"]
    options = {"waves_per_eu": config["waves_per_eu"]} if "waves_per_eu" in config else {}
    project_rows(
        (cdiv(experts, rows), x.shape[0], 1),
        x, weight, out, x.stride(0), weight.stride(0), round_to_bf16,
        E=experts, D=hidden, ROWS=rows, BLOCK_K=block_k, IN_FLIGHT=min(config["unroll"], cdiv(hidden, block_k)),
        num_warps=config["num_warps"], **options,
    )  # fmt: skip


def _wave_slices(config: Config, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> None:
    tokens, (experts, hidden) = x.shape[0], weight.shape
    block_m, block_n, waves = config["block_m"], config["block_n"], config["num_warps"]
    project_slices(
        (cdiv(experts, block_n), cdiv(tokens, block_m), 1),
        x, weight, out, tokens, x.stride(0), weight.stride(0), round_to_bf16,
        E=experts, D=hidden, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=config["block_k"], SLICES=waves,
        num_warps=waves, num_stages=config["num_stages"],
    )  # fmt: skip


def _matrix_unit(config: Config, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> None:
    matmul.matmul(config, x, weight, None, out, round_to_bf16)


def _torch(config: Config, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> None:
    if x.requires_grad or weight.requires_grad:
        x, weight = x.detach(), weight.detach()
    x_first, chunk = config["order"] == "x_first", config.get("chunk")
    if x.is_cuda and not round_to_bf16:
        # A bf16 product rounds by itself. Only GPUs can be asked to keep its fp32 sums.
        if x_first:
            torch.mm(x, weight.T, out_dtype=torch.float32, out=out)
        else:
            out.copy_(torch.mm(weight, x.T, out_dtype=torch.float32).T)
        return
    upcast = config.get("upcast")
    x = x.float() if upcast else x
    for rows, logits in zip(weight.split(chunk), out.split(chunk, 1), strict=True) if chunk else [(weight, out)]:
        rows = rows.float() if upcast else rows
        product = linear(x, rows) if x_first else linear(rows, x).T
        logits.copy_(product.bfloat16() if upcast and round_to_bf16 else product)


_OFFSETS_FIT = f"max(hidden, experts) < {matmul.MAX_ROW}"
# Tokens are the grid's second axis, which CUDA caps.
_SUPPORTS_FEW_TOKENS = f"backend != 'cpu' and tokens <= 65535 and {_OFFSETS_FIT}"

VARIANTS = [
    Variant(
        "wave_rows",
        _wave_rows,
        space={
            "experts_per_wave": [1, 2, 4, 8],
            "block_k": [256, 512, 1024, 2048, 4096],
            "unroll": [1, 2, 4, 7, 14, 28],
            "num_warps": [1, 2, 4, 8],
            "waves_per_eu": Param([0, 4, 8], when="backend == 'hip'"),
        },
        supports=_SUPPORTS_FEW_TOKENS,
        # Each token reads the weights again. Every lane gets a 16-byte load, and its loads fit in registers.
        search=(
            "(tokens <= 4 or tokens * experts <= 8192)"
            " and block_k >= 8 * wave_size * num_warps and (block_k < 2 * hidden or block_k <= 512)"
            " and (unroll == 1 or block_k * cdiv(unroll, 2) < hidden)"
            " and block_k * unroll * experts_per_wave <= 256 * wave_size * num_warps"
        ),
        replayable=True,
    ),
    Variant(
        "wave_slices",
        _wave_slices,
        space={
            "block_m": [16, 8],
            "block_n": [16, 8],
            "block_k": [128, 64, 256],
            "num_warps": [4, 8],
            "num_stages": [2, 3, 4, 5, 8],
        },
        supports=f"{_SUPPORTS_FEW_TOKENS} and (backend != 'hip' or min(block_m, block_n) >= 16)",
        search=(
            "tokens * experts <= 65536 and (backend != 'hip' or num_stages <= 3)"
            " and 2 * (block_m + block_n) * block_k * num_warps * (num_stages - 1) <= lds_bytes"
            " and num_stages <= cdiv(hidden, block_k * num_warps) + 1"
        ),
        replayable=True,
    ),
    Variant(
        "matrix_unit",
        _matrix_unit,
        space={
            "block_m": [16, 32, 64, 128],
            "block_n": [16, 32, 64, 128, 256],
            "block_k": [64, 128, 256],
            "split_k": [1, 2, 3, 4, 7, 8, 9, 14, 16, 28],
            "num_warps": [4, 1, 2, 8],
            "num_stages": [2, 3, 4, 5, 8],
            **matmul.OVERLAP_SPACE,
            **matmul.AMD_SPACE,
        },
        supports=f"{matmul.SUPPORTS} and {_OFFSETS_FIT}",
        search=(
            f"{matmul.SEARCH} and {matmul.split_rule('experts', 'hidden')}"
            " and (block_m < 2 * tokens or block_m == 16) and 16 * block_m >= min(tokens, 1024)"
            " and (block_n < 2 * experts or block_n == 16)"
        ),
        replayable=True,
    ),
    Variant(
        "torch",
        _torch,
        space={
            "order": ["x_first", "weight_first"],
            "chunk": Param([0, 32, 128], when="backend == 'cpu'"),
            "upcast": Param([False, True], when="backend == 'cpu'"),
        },
        supports="backend != 'cpu' or round_to_bf16 or upcast",
        search="backend != 'cpu' or chunk < experts",
    ),
    *dense.ROUTER,
]

# Rows that are not aligned are loaded two bytes at a time, and then only a small tile fits in registers.
_AMD = "backend == 'hip' and hidden % 16 == 0"
DEFAULTS = [
    Default("wave_rows", {"block_k": 512, "unroll": 2}, "backend == 'hip' and tokens <= 2"),
    Default("matrix_unit", {"block_n": 64, "split_k": 14}, f"{_AMD} and tokens <= 32"),
    Default("matrix_unit", {"block_m": 64, "block_n": 64, "split_k": 7}, f"{_AMD} and tokens <= 512"),
    Default("matrix_unit", {"block_m": 128, "block_n": 128}, _AMD),
    Default("matrix_unit", {"block_n": 32, "split_k": 4}, "backend == 'hip' and tokens <= 32"),
    Default("wave_rows", {"block_k": 2048, "num_warps": 8}, "backend == 'cuda' and tokens == 1"),
    Default(
        "matrix_unit",
        {"block_n": 64, "num_stages": 8, "split_k": 7},
        "arch == 'sm_90' and hidden % 16 == 0 and tokens <= 32",
    ),
    Default("torch", {}),
    Default("torch", {"upcast": True}, "backend == 'cpu' and not round_to_bf16"),
]
