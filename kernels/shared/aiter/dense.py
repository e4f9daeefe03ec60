"""AITER's dense products. `tgemm` picks a kernel from AITER's own tuned tables, as it does in an engine."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.shared.aiter import ON_AMD, Config, call_into


def _gemm(config: Config, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    from aiter.tuned_gemm import tgemm

    # Some of its kernels take no strides, and only dense rows were checked.
    call_into(out, "out", tgemm.mm, x.contiguous(), weight.contiguous(), bias)


def _router(config: Config, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> None:
    from aiter.tuned_gemm import tgemm

    with torch.no_grad():
        out.copy_(tgemm.mm(x.contiguous(), weight.contiguous()))


def _slack(tokens: int, n: int, k: int, dtype: str = "bf16", bias: bool = False) -> float:
    """A row may split K, and add the parts in the result's dtype. Their roundings add up as a random walk."""
    from aiter.tuned_gemm import get_GEMM_A16W16_config

    name = str(torch.bfloat16 if dtype == "bf16" else torch.float16)
    return math.sqrt(max(1, get_GEMM_A16W16_config(tokens, n, k, bias, name, name).get("splitK") or 1))


_gemm.slack = lambda config, shape: _slack(**shape)  # type: ignore[attr-defined]
_router.slack = lambda _, shape: _slack(shape["tokens"], shape["experts"], shape["hidden"])  # type: ignore[attr-defined]


def _kimi_router(config: Config, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> None:
    from aiter.ops.flydsl.kimi_k3_gate import kimi_k3_b1_gate_projection

    kimi_k3_b1_gate_projection(x.contiguous(), weight.contiguous(), out=out)


GEMM = [Variant("aiter", _gemm, supports=ON_AMD, needs="aiter.tuned_gemm")]
ROUTER = [
    # Asked for fp32, most of its kernels round to bf16 and cast that up.
    Variant("aiter", _router, supports=f"{ON_AMD} and round_to_bf16", needs="aiter.tuned_gemm"),
    Variant(
        "aiter_kimi_k3",
        _kimi_router,
        supports="arch == 'gfx950' and tokens == 1 and hidden == 7168 and experts == 896 and round_to_bf16",
        needs="aiter.ops.flydsl.kimi_k3_gate",
    ),
]
