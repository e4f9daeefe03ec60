"""The attention of each layer: grouped-query, latent, or a delta net."""

from __future__ import annotations

from collections.abc import Sequence

from kernelpick.core.errors import InputError, show
from kernelpick.core.text import plural
from kernelpick.engines.planner.blocks import attention as blocks
from kernelpick.engines.planner.config import Config
from kernelpick.engines.planner.keys.layers import ALONE, FULL, LINEAR, SLIDING, VALUE_HEADS, by_kind
from kernelpick.engines.planner.rank import Layers, Rank

_ATTENDING = (FULL, SLIDING, "chunked_attention", "indexed_attention", "attention")
_HEADS = ("num_attention_heads", "n_head", "n_heads")
_KV_HEADS = ("num_key_value_heads", "num_attention_groups", "num_kv_heads", "n_kv_heads", "multi_query_group_num")


def read_attention(rank: Rank, kinds: Sequence[str]) -> None:
    config = rank.config
    for kind, layers in by_kind(enumerate(kinds)).items():
        if kind == LINEAR and VALUE_HEADS in config:
            names = ("linear_num_key_heads", VALUE_HEADS, "linear_key_head_dim", "linear_value_head_dim")
            blocks.gated_delta_net(rank, layers, *map(config.need, names))
        elif kind == LINEAR and (section := config.section("linear_attn_config")):
            has_full_gate = bool(section.flag("use_full_rank_gate"))
            blocks.channel_delta_net(rank, layers, section.need("num_heads"), section.need("head_dim"), has_full_gate)
        elif kind in _ATTENDING and config.size("kv_lora_rank"):
            _latent(rank, layers)
        elif kind in _ATTENDING:
            for sizes, alike in by_kind((n, _grouped(rank, kind, n, len(kinds))) for n in layers).items():
                blocks.grouped(rank, alike, sizes)
                if (per_head := config.flag("use_head_wise_attn_gate")) or config.flag("attn_gate_projection"):
                    blocks.output_gate(rank, alike, sizes.heads, sizes.value_dim, bool(per_head))
        elif kind not in ALONE:
            part = f"the {plural(len(layers), 'layer')} of type {show(kind)}"
            rank.unaccounted(part, "no key that plan knows gives their sizes")


def _grouped(rank: Rank, kind: str, layer: int, layers: int) -> blocks.Grouped:
    config = rank.config
    heads, kv_heads = config.need(*_HEADS), config.size(*_KV_HEADS)
    head_dim, value_dim = config.size("head_dim") or config.size("kv_channels"), config.size("v_head_dim")
    if not head_dim:
        if rank.hidden % heads:
            raise InputError(f"the {heads} attention heads do not divide the hidden size {rank.hidden}; add head_dim")
        head_dim = rank.hidden // heads
        rank.draft.assume(f"a head has {head_dim} dimensions, the hidden size over the heads; head_dim would say")
    if kind == SLIDING:
        kv_heads *= config.size("sliding_kv_heads_factor") or 1
    for own in _overrides(config, kind, layer):
        heads, kv_heads = own.size(*_HEADS) or heads, own.size(*_KV_HEADS) or kv_heads
        head_dim, value_dim = own.size("head_dim") or head_dim, own.size("v_head_dim") or value_dim
    if not kv_heads:
        kv_heads = 1 if config.flag("multi_query") else heads
        rank.draft.assume(f"attention has {plural(kv_heads, 'KV head')}; num_key_value_heads would say")
    if layer >= layers - config.size("num_kv_shared_layers"):
        kv_heads = 0
    is_gated = config.flag("attn_output_gate")
    if is_gated is None and VALUE_HEADS in config:
        is_gated = True
        rank.draft.assume("the query projection also makes an output gate, as is usual beside a gated delta net")
    query_dim = (2 if is_gated else 1) * head_dim
    return blocks.Grouped(heads, kv_heads, query_dim, head_dim, value_dim or head_dim, *_biases(rank))


def _overrides(config: Config, kind: str, layer: int) -> list[Config]:
    """The sections that give this layer other heads than the model's, the weakest first."""
    sliding = {name: config.size(f"swa_{name}") for name in (_HEADS[0], _KV_HEADS[0], "head_dim", "v_head_dim")}
    sliding[_HEADS[0]] = sliding[_HEADS[0]] or config.size("num_sliding_attention_heads")
    full = {"head_dim": config.size("global_head_dim"), _KV_HEADS[0]: config.size("num_global_key_value_heads")}
    if config.flag("attention_k_eq_v") is False:
        del full[_KV_HEADS[0]]
    found = [Config(sliding if kind == SLIDING else full)]
    if (other := config.section("attention_other_setting")) and kind == (other.word("attention_type") or SLIDING):
        found.append(other)
    if each := config.section("per_layer_config"):
        found += filter(None, [each.section(*(f"{layer:0{digits}}" for digits in range(1, 5)))])
    return found


def _biases(rank: Rank) -> tuple[bool, bool]:
    """Whether the qkv projection has one, and whether the output projection has."""
    config = rank.config
    both = config.first_flag("attention_bias", "use_bias")
    qkv, output = config.flag("qkv_bias", "use_qkv_bias", "add_qkv_bias"), config.flag("attention_out_bias")
    if both is None and qkv is None:
        rank.draft.assume('attention has no bias, as no key says so. If it has, add "qkv_bias": true')
    if both and output is None:
        rank.draft.assume('attention\'s output has a bias too. If it has none, add "attention_out_bias": false')
    return bool(both or qkv), bool(both if output is None else output)


def _latent(rank: Rank, layers: Layers) -> None:
    config = rank.config
    config.ignore(*_KV_HEADS, "head_dim", "qk_head_dim")  # They follow from the rest.
    sizes = blocks.Latent(
        config.need(*_HEADS), config.size("q_lora_rank"), config.need("kv_lora_rank"), config.need("qk_nope_head_dim"),
        config.size("qk_rope_head_dim"), config.need("v_head_dim"),
    )  # fmt: skip
    blocks.latent(rank, layers, sizes)
    if config.flag("mla_use_output_gate"):
        blocks.output_gate(rank, layers, sizes.heads, sizes.value_dim, per_head=False)
