"""FP8 linear layers. They keep their weights as they are, so each size goes its own way.

Only the product is replaced, so vLLM still fuses the quantisation into the norm or the activation before it. Where it
has nothing to fuse it into, the quantisation is ours too.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config

from kernelpick.engines.plugin.layer import Layer
from kernelpick.engines.plugin.linear import our_fp8_product
from kernelpick.engines.vllm.layers.node import node
from kernelpick.engines.vllm.ops import stock_fp8
from kernelpick.engines.vllm.ops.fp8_linear import OP, scales_for
from kernelpick.engines.vllm.releases import VLLM

_GEMMA_NORMS = ("gemma", "qwen3_next", "qwen3_5")


def describe(name: str, kind: str, layer: Any, bias: Tensor | None, config: Any) -> Layer:
    if isinstance(found := stock_fp8.read_linear(layer), str):
        return Layer(kind, why=found)
    (stock, weight, scale), kernel = found, stock_fp8.kernel_of(layer)
    by_block = stock.fields["scaling"] == "block"
    bias, is_given = (
        None if by_block else bias,
        not by_block or (kernel.apply_input_quant and not _is_apart(name, stock, config)),
    )
    family = VLLM.family(OP, **{**stock.fields, "bias": bias is not None} | ({"x_scale": "given"} if is_given else {}))

    def take() -> None:
        stock_fp8.linears[weight.shape, scale.shape] = stock
        if by_block:
            if kernel.apply_input_quant:
                stock.kernel.quant_fp8 = kernel.quant_fp8.forward  # A module's call would slow a prefill's host.
            kernel.apply_block_scaled_mm, kernel.apply_input_quant = _by_block, is_given
        else:
            kernel.apply_scaled_mm = functools.partial(_by_channel, stock.is_transposed)

    def rehearse(tokens: int) -> None:
        x = weight.new_zeros((tokens, weight.shape[1]), dtype=weight.dtype if is_given else torch.bfloat16)
        _product(
            x, scales_for(family, scale.new_ones(tokens, scale.shape[1])) if is_given else None, weight, scale, bias
        )

    return Layer(kind, OP, family, config.scheduler_config.max_num_batched_tokens, take=take, rehearse=rehearse)


def _is_apart(name: str, stock: stock_fp8.Linear, config: Any) -> bool:
    """Whether vLLM quantises its input in a launch of its own.

    It does after attention, in the shared experts, and after Gemma's norms, whose weights are widened to fp32.
    """
    after_gemma = config.model_config.hf_text_config.model_type.startswith(_GEMMA_NORMS) and "down_proj" not in name
    is_unfused = name.endswith((".o_proj", ".out_proj")) or ".shared_expert" in name or after_gemma
    with set_current_vllm_config(config):
        return is_unfused and stock.fields["kernel"] != "aiter" and stock.kernel.quant_fp8.enabled()


def _by_block(A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
    return _node(A, None if A.dtype == torch.bfloat16 else As, B, Bs, None)


def _by_channel(
    is_transposed: bool, *, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, bias: Tensor | None, output_shape: list[int],
    out_dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    tokens = math.prod(output_shape[:-1])  # For PyTorch's kernel, vLLM adds rows to a small batch.
    out = _node(A[:tokens], As[:tokens], B.T if is_transposed else B, Bs, bias)
    return out.view(*output_shape[:-1], out.shape[1])


def _product(x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    fields = stock_fp8.linears[weight.shape, weight_scale.shape].fields
    ours = our_fp8_product(VLLM, OP, fields, x, x_scale, weight, weight_scale, bias)
    return stock_fp8.linear(x, x_scale, weight, weight_scale, bias) if ours is None else ours


_node = node(
    "vllm_fp8_linear(Tensor x, Tensor? x_scale, Tensor weight, Tensor weight_scale, Tensor? bias) -> Tensor",
    _product,
    lambda x, _, weight, *__: x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.bfloat16),
)
