"""Linear layers, routers and the output head. They keep their weights as they are, so each size goes its own way."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from kernelpick.engines.plugin.calls import is_ours
from kernelpick.engines.plugin.layer import Layer, first
from kernelpick.engines.plugin.linear import HALVES, for_every_rank, linear_layer, our_product
from kernelpick.engines.vllm.layers import fp8_linear
from kernelpick.engines.vllm.layers.node import node, plain_parameters
from kernelpick.engines.vllm.ops import stock
from kernelpick.engines.vllm.ops.dense import LINEAR, ROUTER
from kernelpick.engines.vllm.ops.stock_fp8 import kernel_of
from kernelpick.engines.vllm.releases import VLLM, setting
from kernelpick.kernels.authoring.launch import empty
from kernelpick.kernels.runtime.tracing import is_traced
from kernelpick.kernels.shared.matmul import unit_stride


def describe_linear(name: str, layer: Any, config: Any) -> Layer | None:
    is_router = isinstance(layer, GateLinear) or name.rpartition(".")[2] in ("router", "gate")
    kind, passes = "router" if is_router else "linear", config.compilation_config.pass_config
    if type(layer.quant_method) is UnquantizedLinearMethod and layer.weight.dim() != 2:
        return None  # A convolution that borrows the class for its weight loader.
    wants_fp32 = isinstance(layer, GateLinear) and layer.out_dtype == torch.float32 and layer.bias is None
    is_fp8 = kernel_of(layer) is not None
    if why := _objection(layer, None if is_fp8 else UnquantizedLinearMethod, config) or first(
        [
            (getattr(passes, "fuse_gemm_comms", False), "vLLM fuses its product with communication"),
            (
                wants_fp32 and (type(layer) is not GateLinear or layer.weight.dtype != torch.bfloat16),
                "its class or dtype is unknown",
            ),
            (
                not wants_fp32 and getattr(layer, "allow_dsv3_router_gemm", False),
                "vLLM has a kernel for this router alone",
            ),
        ]
    ):
        return Layer(kind, why=why)
    if not wants_fp32:
        describe = functools.partial(fp8_linear.describe, name) if is_fp8 else _linear_layer
        return _sharded_layer(describe, kind, layer, config)
    (experts, hidden), rounds = layer.weight.shape, not layer.allow_cublas_router_gemm

    def take() -> None:
        stock.adopt("router", layer, None)
        layer.__class__ = KernelpickGateLinear

    family = VLLM.family(ROUTER, hidden=hidden, experts=experts, round_to_bf16=rounds)
    rehearse = lambda tokens: _router(layer.weight.new_zeros(tokens, hidden), layer.weight, rounds)  # noqa: E731
    return Layer(kind, ROUTER, family, config.scheduler_config.max_num_batched_tokens, take=take, rehearse=rehearse)


def _sharded_layer(describe: Callable[..., Layer], kind: str, layer: Any, config: Any) -> Layer:
    is_split = isinstance(layer, RowParallelLinear) and layer.tp_size > 1
    bias = None if layer.skip_bias_add or (is_split and layer.tp_rank) else layer.bias
    return for_every_rank(describe(kind, layer, bias, config), is_split)


def describe_head(head: Any, config: Any) -> Layer:
    other_dtype = config.model_config.head_dtype != config.model_config.dtype
    if why := _objection(head, UnquantizedEmbeddingMethod, config) or (
        "it has its own head_dtype" if other_dtype else ""
    ):
        return Layer("head", why=why)
    return _linear_layer("head", head, getattr(head, "bias", None), config)


def _objection(layer: Any, unquantised: type | None, config: Any) -> str:
    """`unquantised` is the method that it must have, or None for an FP8 layer."""
    if unquantised and type(layer.quant_method) is not unquantised:
        return f"its method is {type(layer.quant_method).__name__}"
    return first(
        [
            (unquantised and layer.weight.dtype not in HALVES, f"its weights are {layer.weight.dtype}"),
            (getattr(config.kernel_config, "linear_backend", "auto") != "auto", "--linear-backend is set"),
        ]
    )


def _linear_layer(kind: str, layer: Any, bias: Tensor | None, config: Any) -> Layer:
    def take() -> None:
        stock.adopt("linear", layer, bias)
        layer.quant_method.__class__ = (
            KernelpickUnquantizedHeadMethod if kind == "head" else KernelpickUnquantizedLinearMethod
        )

    most = config.scheduler_config.max_num_batched_tokens
    return replace(linear_layer(VLLM, LINEAR, kind, layer, bias, most), take=take)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    ours = our_product(VLLM, LINEAR, x, weight, bias)
    return stock.linear(x, weight, bias) if ours is None else ours


def _router(x: Tensor, weight: Tensor, rounds: bool) -> Tensor:
    shape = _router_shape(len(x), *weight.shape, rounds)
    if x.dim() != 2 or x.dtype != weight.dtype or not is_ours(ROUTER, x.get_device(), shape):
        return stock.router(x, weight)
    out = empty(x, len(x), len(weight), torch.float32)
    ROUTER.dispatch(unit_stride(x), unit_stride(weight), out, rounds, **shape)
    return out


@functools.lru_cache(maxsize=4096)
def _router_shape(tokens: int, experts: int, hidden: int, rounds: bool) -> Any:
    given = {"tokens": tokens, "hidden": hidden, "experts": experts, "round_to_bf16": rounds}
    return ROUTER.spec.shape(given | setting())


_linear_node = node(
    "vllm_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    _linear,
    lambda x, weight, _: x.new_empty((*x.shape[:-1], weight.shape[0])),
)
_router_node = node(
    "vllm_router(Tensor x, Tensor weight, bool rounds) -> Tensor",
    _router,
    lambda x, weight, _: x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=torch.float32),
)


class _Method(QuantizeMethodBase):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if is_traced():
            return _linear_node(x, layer.weight, bias)
        with plain_parameters():  # The layer itself is at hand, which spares the host a stand-in.
            ours = our_product(VLLM, LINEAR, x, layer.weight, bias)
            return super().apply(layer, x, bias) if ours is None else ours


class KernelpickUnquantizedLinearMethod(_Method, UnquantizedLinearMethod):
    pass


class KernelpickUnquantizedHeadMethod(_Method, UnquantizedEmbeddingMethod):
    pass


class KernelpickGateLinear(GateLinear):
    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, None]:
        logits = _router_node(x, self.weight, not self.allow_cublas_router_gemm)
        return (logits, None) if self.return_bias else logits
