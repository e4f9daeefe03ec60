"""The dense linear layer's variants and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernelpick.core.spec.op import Default, Param
from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.shared import matmul, pointwise, skinny
from kernelpick.kernels.shared.aiter import dense

Config = Mapping[str, Any]


def _wave_rows(config: Config, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    skinny.by_rows(config, config["rows_per_wave"], x, weight, bias, out, False)


def _wave_slices(config: Config, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    skinny.by_slices(config, x, weight, bias, out, False)


def _matrix_unit(config: Config, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    matmul.matmul(config, x, weight, bias, out, False)


def _torch(config: Config, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        with torch.no_grad():
            _torch(config, x, weight, bias, out)
    elif config.get("upcast"):
        chunk, x = config["chunk"] or len(weight), x.float()
        for start in range(0, len(weight), chunk):
            product = x @ weight[start : start + chunk].float().T
            out[:, start : start + chunk] = product if bias is None else product + bias[start : start + chunk]
    elif bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


VARIANTS = [
    *skinny.variants(_wave_rows, _wave_slices, "n", "k", "rows_per_wave", pointwise.EARLY_LAUNCH),
    Variant(
        "matrix_unit",
        _matrix_unit,
        space={
            "block_m": [16, 32, 64, 128, 256],
            "block_n": [16, 32, 64, 128, 256],
            "block_k": [64, 32, 128, 256],
            "group_m": [1, 8],
            "split_k": [1, 2, 3, 4, 8],
            "num_warps": [4, 2, 8],
            "num_stages": [2, 3, 4, 5, 6, 8],
            **matmul.OVERLAP_SPACE,
            **matmul.AMD_SPACE,
        },
        supports=f"{matmul.SUPPORTS} and max(n, k) < {matmul.MAX_ROW}",
        search=(
            f"{matmul.SEARCH} and {matmul.split_rule('n', 'k')}"
            " and (block_m <= 4 * tokens or block_m == 16) and 16 * block_m >= min(tokens, 1024)"
            " and (block_n < 2 * n or block_n == 16) and (group_m == 1 or tokens > block_m)"
        ),
        replayable=True,
    ),
    Variant(
        "torch",
        _torch,
        space={
            "upcast": Param([False, True], when="backend == 'cpu'"),
            "chunk": Param([0, 64, 256], when="backend == 'cpu'"),
        },
        search="backend != 'cpu' or chunk == 0 or (upcast and chunk < n)",
    ),
    *dense.GEMM,
]

# Rows that are not aligned are loaded two bytes at a time, and then only a small tile fits in registers.
_AMD = "backend == 'hip' and k % 16 == 0"
DEFAULTS = [
    Default("matrix_unit", {"block_n": 64, "block_k": 128, "split_k": 4}, f"{_AMD} and tokens <= 32"),
    Default("matrix_unit", {"block_m": 64, "block_n": 64, "group_m": 8}, f"{_AMD} and tokens <= 512"),
    Default("matrix_unit", {"block_m": 128, "block_n": 128, "group_m": 8}, _AMD),
    Default("matrix_unit", {"block_n": 32, "block_k": 32}, "backend == 'hip' and tokens <= 32"),
    Default("torch", {}),
]
