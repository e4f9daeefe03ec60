"""Finding the layers of a model that SGLang has built."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from kernelpick.engines.plugin.census import census_of
from kernelpick.engines.plugin.layer import Layer, head_class, kept_on, within
from kernelpick.engines.sglang.hooks import takeover
from kernelpick.engines.sglang.layers import dense, experts, gdn, stored_experts, topk
from kernelpick.engines.sglang.layers.limits import SetUp


def experts_of(model: Any, set_up: SetUp) -> Iterator[tuple[Any, Layer]]:
    """Those that must be decided before their weights are loaded."""
    for block in model.modules():
        for module in block.children():
            if isinstance(module, FusedMoE) and type(module.quant_method) not in stored_experts.METHODS:
                yield module, kept_on(module) or within(experts.describe(block, module, set_up), set_up.objection)


def layers_of(model: Any, set_up: SetUp) -> Iterator[tuple[Any, Layer]]:
    early = dict(experts_of(model, set_up))
    head = head_class(model, set_up.model.hf_text_config, ParallelLMHead, VocabParallelEmbedding)
    towers = _towers(model)
    for name, module in model.named_modules():
        if layer := early.get(module) or kept_on(module):
            yield module, layer
            continue
        if isinstance(module, FusedMoE):
            layer = stored_experts.describe(module, set_up)
        elif isinstance(module, LinearBase) and name.startswith(towers):
            layer = Layer("linear", why="it is outside the language model")
        elif isinstance(module, LinearBase):
            layer = dense.describe_linear(name, module, set_up)
        elif isinstance(module, head):
            layer = dense.describe_head(module, set_up)
        elif isinstance(module, TopK):
            layer = topk.describe(model.get_submodule(name.rpartition(".")[0]), module, set_up)
        elif isinstance(module, RadixLinearAttention):
            layer = gdn.describe(module, set_up)
        if layer:
            yield module, within(layer, set_up.objection)


def _towers(model: Any) -> tuple[str, ...]:
    """The prefixes of a model's parts beside the language model.

    SGLang builds a vision tower even for text alone, and its layers would take much of a tuning budget.
    """
    attends = {
        f"{name}.": any(isinstance(module, RadixAttention | RadixLinearAttention) for module in part.modules())
        for name, part in model.named_children()
    }
    return tuple(prefix for prefix in attends if not attends[prefix]) if any(attends.values()) else ()


def census(model: Any, model_config: Any) -> dict[str, Any]:
    plugin = takeover()
    return census_of(layers_of(model, SetUp(model_config)), plugin.overrides if plugin else None)
