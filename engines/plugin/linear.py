"""A linear layer, unquantised or FP8. It keeps its weights as they are, so each size goes its own way."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from kernelpick.core.values import Values
from kernelpick.engines.plugin.calls import is_ours
from kernelpick.engines.plugin.host import Host
from kernelpick.engines.plugin.layer import Layer
from kernelpick.kernels.authoring.arguments import FLOAT_NAMES
from kernelpick.kernels.authoring.launch import empty
from kernelpick.kernels.authoring.op import Op
from kernelpick.kernels.shared.fp8 import Scaling
from kernelpick.kernels.shared.matmul import unit_stride

HALVES = (torch.bfloat16, torch.float16)


def linear_layer(host: Host, op: Op, kind: str, module: Any, bias: Tensor | None, max_tokens: int) -> Layer:
    n, k = module.weight.shape

    def rehearse(tokens: int) -> None:
        our_product(host, op, module.weight.new_zeros(tokens, k), module.weight, bias)

    family = host.family(op, n=n, k=k, dtype=FLOAT_NAMES[module.weight.dtype], bias=bias is not None)
    return Layer(kind, op, family, max_tokens, rehearse=rehearse)


def for_every_rank(layer: Layer, is_split: bool) -> Layer:
    """Of a layer that is split by rows, only the first rank adds the bias. It tunes for the others too."""
    if is_split and layer.op and layer.family["bias"]:
        layer.parts = [(layer.op, {**layer.family, "bias": False})]
    return layer


def our_product(host: Host, op: Op, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """None at a size that the engine keeps."""
    n, k = weight.shape
    tokens = x.numel() // k
    if not tokens:  # A rank may be idle.
        return None
    shape = _shape(host, op, tokens, n, k, weight.dtype, bias is not None)
    if x.dtype != weight.dtype or not is_ours(op, x.get_device(), shape):
        return None
    out = empty(x, tokens, n, x.dtype)
    op.dispatch(unit_stride(x if x.dim() == 2 else x.reshape(tokens, k)), unit_stride(weight), bias, out, **shape)
    return out if x.dim() == 2 else out.view(*x.shape[:-1], n)


@functools.lru_cache(maxsize=4096)
def _shape(host: Host, op: Op, tokens: int, n: int, k: int, dtype: torch.dtype, bias: bool) -> Values:
    return op.spec.shape({"tokens": tokens, "n": n, "k": k, "dtype": FLOAT_NAMES[dtype], "bias": bias} | host.setting())


def our_fp8_product(
    host: Host, op: Op, fields: Values, x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor,
    bias: Tensor | None,
) -> Tensor | None:  # fmt: skip
    """For `x [tokens, k]`, which is quantised already if it has `x_scale`. None at a size that the engine keeps."""
    shape = _fp8_shape(host, op, fields, x.shape[0], x_scale is not None, bias is not None)
    if not is_ours(op, x.get_device(), shape) or (x_scale is not None and x_scale.dtype != torch.float32):
        return None
    scaling, out = Scaling(shape["scaling"] == "block", shape["x_scale"]), empty(x, len(x), len(weight), torch.bfloat16)
    op.dispatch(unit_stride(x), x_scale, weight, weight_scale, bias, scaling, shape["layout"] == "aiter", out, **shape)
    return out


@functools.lru_cache(maxsize=4096)
def _fp8_shape(host: Host, op: Op, fields: Values, tokens: int, is_given: bool, bias: bool) -> Values:
    given = {**fields, "tokens": tokens, "bias": bias} | ({"x_scale": "given"} if is_given else {})
    return op.spec.shape(given | host.setting())
