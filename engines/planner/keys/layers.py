"""Which kind of block each layer has."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from kernelpick.core.errors import InputError, show
from kernelpick.core.text import plural
from kernelpick.engines.planner.config import Config

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
VALUE_HEADS = "linear_num_value_heads"
# In a model that has these kinds, each layer is one block, and not attention with a feed-forward half.
ALONE = ("mlp", "moe")
_LETTERS = {"M": "mamba", "*": FULL, "-": "mlp", "E": "moe"}
T = TypeVar("T")


def by_kind(kinds: Iterable[tuple[int, T]]) -> dict[T, list[int]]:
    layers: dict[T, list[int]] = {}
    for layer, kind in kinds:
        layers.setdefault(kind, []).append(layer)
    return layers


def layer_kinds(config: Config, layers: int) -> list[str]:
    every = range(layers)
    if pattern := config.text("hybrid_override_pattern"):
        if strange := set(pattern) - set(_LETTERS):
            raise InputError(f"hybrid_override_pattern has {show(min(strange))}; plan knows {', '.join(_LETTERS)}")
        return _all("hybrid_override_pattern", [_LETTERS[letter] for letter in pattern], layers)
    for name in ("layer_types", "layers_block_type"):
        if types := config.words(name):
            return _all(name, types, layers)
    if sliding := config.sizes("hybrid_layer_pattern"):
        return _all("hybrid_layer_pattern", [SLIDING if is_sliding else FULL for is_sliding in sliding], layers)
    if section := config.section("linear_attn_config"):
        if not (linear := set(section.sizes("kda_layers") or ()) & set(range(1, layers + 1))):
            raise InputError("linear_attn_config.kda_layers does not say which layers are linear; add it")
        return [LINEAR if n + 1 in linear else FULL for n in every]
    if VALUE_HEADS in config:
        return [LINEAR if (n + 1) % (config.size("full_attention_interval") or 4) else FULL for n in every]
    if period := config.size("attn_layer_period"):
        return [FULL if n % period == config.size("attn_layer_offset") else "mamba" for n in every]
    for name, other in (("attn_layer_indices", "mamba"), ("full_attn_idxs", "conv")):
        if (listed := config.sizes(name)) is not None:
            return [FULL if n in listed else other for n in every]
    return [FULL] * layers


def _all(name: str, kinds: list[str], layers: int) -> list[str]:
    if len(kinds) < layers:
        raise InputError(f"{name} lists {plural(len(kinds), 'layer')} of {layers}; list them all")
    return kinds[:layers]


def sparse_layers(config: Config, layers: int) -> list[int]:
    """Those with experts, in a model that has some."""
    listed, types = config.sizes("moe_layers_enum", "moe_layer_list", "moe_layers"), config.words("mlp_layer_types")
    first = config.size("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    last, dense = config.number("moe_layer_end_index"), set(config.sizes("mlp_only_layers") or ())
    if last is not None and last >= 0:
        dense.update(range(int(last) + 1, layers))
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval") or 1
    frequency = config.sizes("moe_layer_freq") or [1]
    if types:
        listed = [layer for layer, kind in enumerate(types) if kind != "dense"]
    elif len(frequency) > 1:
        listed = [layer for layer, is_sparse in enumerate(frequency) if is_sparse]
    elif period := config.size("expert_layer_period"):
        listed = list(range(config.size("expert_layer_offset"), layers, period))
    if listed is not None:
        return sorted(layer for layer in set(listed) if layer < layers)
    return [n for n in range(first, layers) if n not in dense and not (n + 1) % step and not n % (frequency[0] or 1)]
