"""AITER's dense products. `tgemm` picks a kernel from AITER's own tuned tables, as it does in an engine."""

# mypy: disable-error-code="import-not-found"

from __future__ import annotations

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

    if round_to_bf16:
        with torch.no_grad():
            out.copy_(tgemm.mm(x.contiguous(), weight.contiguous()))
    else:
        call_into(out, "out", tgemm.mm, x.contiguous(), weight.contiguous(), otype=torch.float32)


def _kimi_router(config: Config, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> None:
    from aiter.ops.flydsl.kimi_k3_gate import kimi_k3_b1_gate_projection

    kimi_k3_b1_gate_projection(x.contiguous(), weight.contiguous(), out=out)


GEMM = [Variant("aiter", _gemm, supports=ON_AMD, needs="aiter.tuned_gemm")]
ROUTER = [
    Variant("aiter", _router, supports=ON_AMD, needs="aiter.tuned_gemm"),
    Variant(
        "aiter_kimi_k3",
        _kimi_router,
        supports="arch == 'gfx950' and tokens == 1 and hidden == 7168 and experts == 896 and round_to_bf16",
        needs="aiter.ops.flydsl.kimi_k3_gate",
    ),
]
