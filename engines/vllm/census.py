"""A loaded model's layers: what each would be tuned as, and what the plugin did with it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from kernelpick.core.values import Values
from kernelpick.engines.vllm.layers import dense, experts, gdn
from kernelpick.engines.vllm.layers.layer import Layer, kept_on, spans
from kernelpick.engines.vllm.layers.limits import objection
from kernelpick.kernels.runtime import dispatch


def layers_of(model: Any, config: Any) -> Iterator[tuple[Any, Layer]]:
    modules = dict(model.named_modules())
    # A model with tied weights may have no head but its embedding.
    has_head = any(isinstance(module, ParallelLMHead) for module in modules.values())
    is_tied = getattr(config.model_config.hf_text_config, "tie_word_embeddings", False)
    for name, module in modules.items():
        if layer := kept_on(module):
            yield module, layer
            continue
        if isinstance(module, LinearBase):
            layer = dense.describe_linear(name, module, config)
        elif isinstance(module, RoutedExperts):
            layer = experts.describe(module, module.quant_method, config)
        elif isinstance(module, ParallelLMHead if has_head or not is_tied else VocabParallelEmbedding):
            layer = dense.describe_head(module, config)
        else:
            layer = gdn.describe(module, config)
        if layer:
            yield module, within_limits(layer, config)


def within_limits(layer: Layer, config: Any) -> Layer:
    return Layer(layer.kind, why=why) if (why := objection(config)) else layer


def workloads(layers: Sequence[Layer]) -> list[dict[str, Any]]:
    """The families to tune, each after its parts, with its sizes and its calls in a step."""
    found: dict[tuple[str, Values], dict[str, Any]] = {}
    for layer in layers:
        for op, family in (*layer.parts, (layer.op, layer.family)) if layer.op else ():
            blank = {"op": op.name, "shape": dict(family), "layers": 0, "tokens": layer.tokens}
            blank |= {"max_tokens": layer.max_tokens, "every_size": layer.every_size}
            found.setdefault((op.name, Values(family)), blank)["layers"] += 1
    return list(found.values())


def census(model: Any, config: Any) -> dict[str, Any]:
    """It needs no plugin. Without one, every layer is left."""
    pairs = list(layers_of(model, config))
    layers = [layer for _, layer in pairs]
    taken = Counter((layer.kind, layer.what, spans(layer.sizes)) for layer in layers if layer.sizes)
    left = Counter(
        (layer.kind, layer.what, layer.why or "the plugin takes no layers") for layer in layers if not layer.sizes
    )
    is_on = any(kept_on(module) for module, _ in pairs)
    return {
        "snapshot": dispatch.current().embedding().snapshot.digest if is_on else None,
        "taken": [
            {"kind": kind, "what": what, "layers": n, "sizes": sizes} for (kind, what, sizes), n in taken.items()
        ],
        "left": [{"kind": kind, "what": what, "layers": n, "why": why} for (kind, what, why), n in left.items()],
        "workloads": workloads(layers),
    }
