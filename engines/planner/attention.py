"""The attention of each layer: grouped-query, latent, or a delta net. Projections are fused as vLLM fuses them."""

from __future__ import annotations

from collections import Counter

from kernelpick.core.errors import InputError, show
from kernelpick.engines.planner.config import Config
from kernelpick.engines.planner.options import DTYPES
from kernelpick.engines.planner.rank import Rank

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_HEADS = ("num_attention_heads", "n_head", "n_heads")
_KV_HEADS = ("num_key_value_heads", "num_attention_groups", "num_kv_heads", "n_kv_heads", "multi_query_group_num")
_VALUE_HEADS = "linear_num_value_heads"
_WIDE_GATE = "it has a value for each channel, and attention_head_gate has one for each head"


def plan_attention(rank: Rank, layers: int) -> None:
    config = rank.config
    for kind, calls in _kinds(config, layers).items():
        if kind == _LINEAR and _VALUE_HEADS in config:
            _gated_delta_net(rank, calls)
        elif kind == _LINEAR and (section := config.section("linear_attn_config")):
            _channel_delta_net(rank, section, calls)
        elif kind not in (_FULL, _SLIDING, "chunked_attention", "indexed_attention", "attention"):
            rank.draft.skip(f"the {calls} layers of type {show(kind)}", "no key that plan knows gives their sizes")
        else:
            (_latent if config.size("kv_lora_rank") else _grouped)(rank, kind, calls)
            rank.draft.skip("attention itself, norms and embeddings", "there is no op for them")


def _kinds(config: Config, layers: int) -> Counter[str]:
    if types := config.words("layer_types"):
        if len(types) < layers:
            raise InputError(f"layer_types lists {len(types)} layers of {layers}; list them all")
        return Counter(types[:layers])
    linear = 0
    if section := config.section("linear_attn_config"):
        linear = sum(1 <= layer <= layers for layer in set(section.sizes("kda_layers") or ()))
        if not linear:
            raise InputError("linear_attn_config.kda_layers does not say which layers are linear; add it")
    elif _VALUE_HEADS in config:
        linear = layers - layers // (config.size("full_attention_interval") or 4)
    return +Counter({_FULL: layers - linear, _LINEAR: linear})


def _grouped(rank: Rank, kind: str, calls: int) -> None:
    config, tp = rank.config, rank.options.tp
    heads, kv_heads = config.need(*_HEADS), config.size(*_KV_HEADS)
    head_dim = config.size("head_dim") or config.size("kv_channels")
    if not head_dim and rank.hidden % heads:
        raise InputError(f"the {heads} attention heads do not divide the hidden size {rank.hidden}; add head_dim")
    head_dim = head_dim or rank.hidden // heads
    sliding_heads, other = config.size("num_sliding_attention_heads"), config.section("attention_other_setting")
    if kind == _SLIDING and sliding_heads:
        heads = sliding_heads
    elif other and kind == (other.word("attention_type") or _SLIDING):
        heads, kv_heads = other.size(*_HEADS) or heads, other.size(*_KV_HEADS) or kv_heads
        head_dim = other.size("head_dim") or head_dim
    kv_heads = kv_heads or (1 if config.flag("multi_query") else heads)
    heads = rank.shard(heads, "attention heads")
    # With fewer KV heads than ranks, each rank holds a copy of one.
    kv_heads = 1 if tp % kv_heads == 0 else rank.shard(kv_heads, "KV heads")

    gated = config.flag("attn_output_gate")
    if gated is None and _VALUE_HEADS in config:
        gated = True
        rank.draft.assume("the query projection also makes an output gate, as is usual beside a gated delta net")
    qkv_bias, output_bias = _biases(rank)
    value_dim = config.size("v_head_dim") or head_dim
    width = (2 if gated else 1) * heads * head_dim + kv_heads * (head_dim + value_dim)
    rank.linear("attention qkv", calls, width, rank.hidden, "self_attn.q_proj", bias=qkv_bias)
    rank.output("attention output", calls, heads * value_dim, "self_attn.o_proj", bias=output_bias)
    if gated:
        rank.draft.skip("applying attention's output gate", _WIDE_GATE)
    if config.flag("use_head_wise_attn_gate"):
        rank.linear("head gate projection", calls, heads, rank.hidden, "self_attn.g_proj")
        rank.add("head gate", "attention_head_gate", calls, heads=heads, head_dim=value_dim, dtype=rank.dtype)


def _biases(rank: Rank) -> tuple[bool, bool]:
    """Whether the qkv projection has one, and whether the output projection has."""
    config = rank.config
    both = config.flag("attention_bias" if "attention_bias" in config else "use_bias")
    qkv, output = config.flag("qkv_bias", "use_qkv_bias", "add_qkv_bias"), config.flag("attention_out_bias")
    if both is None and qkv is None:
        rank.draft.assume('attention has no bias, as no key says so. If it has, add "qkv_bias": true')
    if both and output is None:
        rank.draft.assume('attention\'s output has a bias too. If it has none, add "attention_out_bias": false')
    return bool(both or qkv), bool(both if output is None else output)


def _latent(rank: Rank, kind: str, calls: int) -> None:
    config, hidden = rank.config, rank.hidden
    heads = rank.shard(config.need(*_HEADS), "attention heads")
    config.ignore(*_KV_HEADS, "head_dim", "qk_head_dim")  # They follow from the rest.
    q_rank, kv_rank = config.size("q_lora_rank"), config.need("kv_lora_rank")
    plain, rotary, value = config.need("qk_nope_head_dim"), config.size("qk_rope_head_dim"), config.need("v_head_dim")
    query = "self_attn.q_b_proj" if q_rank else "self_attn.q_proj"
    rank.linear("attention latents", calls, q_rank + kv_rank + rotary, hidden, "self_attn.kv_a_proj_with_mqa")
    rank.linear("attention query", calls, heads * (plain + rotary), q_rank or hidden, query)
    rank.linear("attention keys and values", calls, heads * (plain + value), kv_rank, "self_attn.kv_b_proj")
    rank.output("attention output", calls, heads * value, "self_attn.o_proj")
    if config.flag("mla_use_output_gate"):
        rank.linear("attention gate projection", calls, heads * value, hidden, "self_attn.g_proj")
        rank.draft.skip("applying attention's output gate", _WIDE_GATE)


def _gated_delta_net(rank: Rank, calls: int) -> None:
    config = rank.config
    key_heads = rank.shard(config.need("linear_num_key_heads"), "key heads of the delta net")
    value_heads = rank.shard(config.need(_VALUE_HEADS), "value heads of the delta net")
    key_dim, value_dim = config.need("linear_key_head_dim"), config.need("linear_value_head_dim")
    width = 2 * key_heads * key_dim + 2 * value_heads * value_dim
    rank.linear("delta net qkvz", calls, width, rank.hidden, "linear_attn.in_proj_qkvz", "linear_attn.in_proj_qkv")
    rank.linear("delta net ba", calls, 2 * value_heads, rank.hidden, "linear_attn.in_proj_ba", "linear_attn.in_proj_b")
    rank.output("delta net output", calls, value_heads * value_dim, "linear_attn.out_proj")
    if state := config.word("mamba_ssm_dtype"):
        states = [DTYPES.get(state.removeprefix("torch."), state)]
    else:
        states = ["fp32", "bf16"]
        rank.draft.assume("the delta net's state may be fp32 or bf16, so both are planned; mamba_ssm_dtype would say")
    for state in states:
        rank.add(
            "delta net decode", "gdn_decode", calls, per_request=True, key_heads=key_heads, value_heads=value_heads,
            key_dim=key_dim, value_dim=value_dim, dtype=rank.dtype, state_dtype=state,
        )  # fmt: skip
    rank.draft.skip("the delta net's prefill and convolution", "there is no op for them")


def _channel_delta_net(rank: Rank, section: Config, calls: int) -> None:
    """Kimi's delta attention (KDA)."""
    heads, head_dim = rank.shard(section.need("num_heads"), "heads of linear attention"), section.need("head_dim")
    width = heads * head_dim
    if section.flag("use_full_rank_gate"):
        fused = -((4 * width + head_dim + heads) // -16) * 16
    else:
        fused = 3 * width + head_dim + heads
        rank.linear("KDA gate down", calls, head_dim, rank.hidden, "self_attn.g_a_proj")
        rank.linear("KDA gate up", calls, width, head_dim, "self_attn.g_b_proj")
    rank.linear("KDA input", calls, fused, rank.hidden, "self_attn.q_proj")
    rank.linear("KDA decay", calls, width, head_dim, "self_attn.f_b_proj")
    rank.output("KDA output", calls, width, "self_attn.o_proj")
    rank.draft.skip("the KDA recurrence", "it decays each channel, and gdn_decode decays a whole head")
