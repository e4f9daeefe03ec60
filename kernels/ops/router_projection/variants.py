"""The router projection's variants and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernelpick.core.spec import Default, Param
from kernelpick.kernels import matmul
from kernelpick.kernels.launch import cdiv
from kernelpick.kernels.op import Variant
from kernelpick.kernels.ops.router_projection.device import project_rows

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


def _matrix_unit(config: Config, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> None:
    matmul.matmul(config, x, weight, None, out, round_to_bf16)


def _torch(config: Config, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> None:
    if x.requires_grad or weight.requires_grad:
        x, weight = x.detach(), weight.detach()
    if config.get("upcast"):
        x = x.float()
    chunk = config.get("chunk")
    for rows, logits in zip(weight.split(chunk), out.split(chunk, 1), strict=True) if chunk else [(weight, out)]:
        rows = rows.to(x.dtype)
        # A bf16 product rounds by itself. Only GPUs can be asked to keep its fp32 sums.
        keep: dict[str, Any] = {} if round_to_bf16 or x.dtype is torch.float32 else {"out_dtype": torch.float32}
        if config["order"] == "weight_first":
            product = torch.mm(rows, x.T, **keep).T
        elif keep:
            torch.mm(x, rows.T, out=logits, **keep)
            continue
        else:
            product = torch.mm(x, rows.T)
        logits.copy_(product.bfloat16() if round_to_bf16 else product)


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
        # Tokens are the grid's second axis, which CUDA caps.
        supports=f"backend != 'cpu' and tokens <= 65535 and hidden < {matmul.MAX_ROW}",
        # Each token reads the weights again. Every lane gets a 16-byte load, and its loads fit in registers.
        search=(
            "tokens <= 64 and block_k >= 8 * wave_size * num_warps and (block_k < 2 * hidden or block_k <= 512)"
            " and block_k * (unroll // 2) < hidden"
            " and block_k * unroll * experts_per_wave <= 256 * wave_size * num_warps"
        ),
    ),
    Variant(
        "matrix_unit",
        _matrix_unit,
        space={
            "block_m": [16, 8, 32, 64, 128],
            "block_n": [16, 8, 32, 64, 128],
            "block_k": [64, 128, 256, 512, 1024],
            "split_k": [1, 2, 3, 4, 7, 8, 9, 14, 16, 28],
            "num_warps": [4, 1, 2, 8],
            "num_stages": [2, 3, 4, 5, 8],
            "overlap_sum": Param([True, False], when="arch == 'sm_90'"),
            **matmul.AMD_SPACE,
        },
        supports=f"{matmul.SUPPORTS} and max(hidden, experts) < {matmul.MAX_ROW}",
        search=(
            f"{matmul.SEARCH} and (block_m < 2 * tokens or block_m <= 16) and 16 * block_m >= min(tokens, 1024)"
            " and (split_k == 1 or cdiv(hidden, block_k * split_k) * block_k * (split_k - 1) < hidden)"
            " and (split_k == 1 or split_k * cdiv(tokens, block_m) * cdiv(experts, block_n) <= 8 * units)"
            " and num_stages <= cdiv(hidden, block_k * split_k) + 1"
            " and (arch != 'sm_90' or overlap_sum)"
        ),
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
]

_TILES = {"block_k": 128, "num_warps": 4, "num_stages": 2}
DEFAULTS = [
    Default("wave_rows", {"block_k": 512, "unroll": 2}, when="backend == 'hip' and tokens <= 2"),
    Default("matrix_unit", {**_TILES, "block_n": 64, "split_k": 8}, when="backend == 'hip' and tokens <= 32"),
    Default(
        "matrix_unit", {**_TILES, "block_m": 64, "block_n": 64, "split_k": 4}, when="backend == 'hip' and tokens <= 512"
    ),
    Default("matrix_unit", {**_TILES, "block_m": 128, "block_n": 128, "block_k": 64}, when="backend == 'hip'"),
    Default("wave_rows", {"block_k": 1024, "unroll": 7, "num_warps": 4}, when="backend == 'cuda' and tokens <= 2"),
    Default("torch", {}),
    Default("torch", {"upcast": True}, when="backend == 'cpu' and not round_to_bf16"),
]
