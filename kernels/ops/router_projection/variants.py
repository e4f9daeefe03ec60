"""The router projection's variants and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from kernelpick.core.spec.op import Default, Param
from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.shared import matmul, skinny
from kernelpick.kernels.shared.aiter import dense

Config = Mapping[str, Any]


def _wave_rows(config: Config, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> None:
    skinny.by_rows(config, config["experts_per_wave"], x, weight, None, out, round_to_bf16)


def _wave_slices(config: Config, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> None:
    skinny.by_slices(config, x, weight, None, out, round_to_bf16)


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


VARIANTS = [
    *skinny.variants(_wave_rows, _wave_slices, "experts", "hidden", "experts_per_wave", {}),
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
        supports=f"{matmul.SUPPORTS} and max(hidden, experts) < {matmul.MAX_ROW}",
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
