"""`vllm.linear` and `vllm.router`: our dense kernels against vLLM's unquantised linear layer and its `GateLinear`."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from kernelpick.engines.vllm.ops.incumbent import Returning, against_vllm
from kernelpick.kernels.authoring.op import Op, Variant
from kernelpick.kernels.ops import gemm, router_projection


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    from kernelpick.engines.vllm.ops.stock import linear

    return linear(x, weight, bias)


def _router(config: object, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> None:
    out.copy_(_logits(config, x, weight, out, round_to_bf16))


def _logits(config: object, x: Tensor, weight: Tensor, out: Tensor, round_to_bf16: bool) -> Tensor:
    from kernelpick.engines.vllm.ops.stock import router

    return router(x, weight)


_router.repeatable = _logits  # type: ignore[attr-defined]


def _ours(op: Op) -> list[Variant]:
    """On a GPU, the op's PyTorch variant is what vLLM runs anyway."""
    return [
        replace(v, supports=f"backend == 'cpu' and ({v.supports})") if v.name == "torch" else v for v in op.variants
    ]


LINEAR = against_vllm(
    gemm.OP,
    "vllm.linear",
    "An unquantised linear layer or output head of vLLM: gemm, against vLLM's own kernel.",
    _ours(gemm.OP),
    Returning(_linear),
)
ROUTER = against_vllm(
    router_projection.OP,
    "vllm.router",
    "vLLM's router with fp32 logits: router_projection, against vLLM's own kernel.",
    _ours(router_projection.OP),
    _router,
)
