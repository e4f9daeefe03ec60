"""Attention, and the recurrences that stand in for it. Counts of heads are the whole model's."""

from __future__ import annotations

from typing import NamedTuple

from kernelpick.engines.planner.options import DTYPES
from kernelpick.engines.planner.rank import Layers, Rank

_WIDE_GATE = "it has a value for each channel, and attention_head_gate has one for each head"
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.qkv_proj")


class Grouped(NamedTuple):
    """`query_dim` is twice `key_dim` where the query has a gate. A layer that borrows keys has no KV heads."""

    heads: int
    kv_heads: int
    query_dim: int
    key_dim: int
    value_dim: int
    qkv_bias: bool = False
    output_bias: bool = False


class Latent(NamedTuple):
    heads: int
    query_rank: int
    kv_rank: int
    plain_dim: int
    rotary_dim: int
    value_dim: int


def grouped(rank: Rank, layers: Layers, sizes: Grouped) -> None:
    heads = rank.shard(sizes.heads, "attention heads")
    kv_heads = sizes.kv_heads and rank.shard_or_copy(sizes.kv_heads, "KV heads")
    width = heads * sizes.query_dim + kv_heads * (sizes.key_dim + sizes.value_dim)
    rank.linear("attention qkv", layers, width, rank.hidden, *_QKV, bias=sizes.qkv_bias)
    _output(rank, layers, heads * sizes.value_dim, sizes.output_bias)
    if sizes.query_dim == 2 * sizes.key_dim:
        rank.draft.skip("applying attention's output gate", _WIDE_GATE)


def latent(rank: Rank, layers: Layers, sizes: Latent) -> None:
    _, q_rank, kv_rank, plain, rotary, value = sizes
    heads, hidden = rank.shard(sizes.heads, "attention heads"), rank.hidden
    latents, query = ("self_attn.kv_a_proj_with_mqa", "self_attn.q_a_proj"), ("self_attn.q_b_proj", "self_attn.q_proj")
    rank.linear("attention latents", layers, q_rank + kv_rank + rotary, hidden, *latents)
    rank.linear("attention query", layers, heads * (plain + rotary), q_rank or hidden, query[not q_rank])
    rank.linear("attention keys and values", layers, heads * (plain + value), kv_rank, "self_attn.kv_b_proj")
    _output(rank, layers, heads * value, False)


def _output(rank: Rank, layers: Layers, width: int, bias: bool) -> None:
    rank.output("attention output", layers, width, "self_attn.o_proj", bias=bias)
    rank.draft.skip("attention itself, norms and embeddings", "there is no op for them")


def output_gate(rank: Rank, layers: Layers, heads: int, value_dim: int, per_head: bool) -> None:
    """One with a projection of its own."""
    heads, modules = rank.shard(heads, "attention heads"), ("self_attn.g_proj", "self_attn.gate_proj")
    rank.draft.assume("attention's gate has a projection of its own. For some models an engine fuses it with qkv")
    if not per_head:
        rank.linear("attention gate projection", layers, heads * value_dim, rank.hidden, *modules)
        rank.draft.skip("applying attention's output gate", _WIDE_GATE)
        return
    rank.linear("head gate projection", layers, heads, rank.hidden, *modules)
    if rank.config.flag("use_head_wise_attn_gate"):
        rank.add("head gate", "attention_head_gate", len(layers), heads=heads, head_dim=value_dim, dtype=rank.dtype)
    else:
        rank.draft.skip("head gate", "attention_head_gate is a sigmoid, and nothing says that this gate is one")


def gated_delta_net(rank: Rank, layers: Layers, key_heads: int, value_heads: int, key_dim: int, value_dim: int) -> None:
    key_heads = rank.shard(key_heads, "key heads of the delta net")
    value_heads = rank.shard(value_heads, "value heads of the delta net")
    qkvz, ba = ([f"linear_attn.in_proj_{end}" for end in ends] for ends in (("qkvz", "qkv", "z"), ("ba", "b", "a")))
    rank.linear("delta net qkvz", layers, 2 * key_heads * key_dim + 2 * value_heads * value_dim, rank.hidden, *qkvz)
    rank.linear("delta net ba", layers, 2 * value_heads, rank.hidden, *ba)
    rank.output("delta net output", layers, value_heads * value_dim, "linear_attn.out_proj")
    if state := rank.config.word("mamba_ssm_dtype"):
        states = [DTYPES.get(state.removeprefix("torch."), state)]
    else:
        states = ["fp32", "bf16"]
        rank.draft.assume("the delta net's state may be fp32 or bf16, so both are planned; mamba_ssm_dtype would say")
    for state in states:
        rank.add(
            "delta net decode", "gdn_decode", len(layers), per_request=True, key_heads=key_heads,
            value_heads=value_heads, key_dim=key_dim, value_dim=value_dim, dtype=rank.dtype, state_dtype=state,
        )  # fmt: skip
    rank.draft.skip("the delta net's prefill and convolution", "there is no op for them")


def channel_delta_net(rank: Rank, layers: Layers, heads: int, head_dim: int, has_full_gate: bool) -> None:
    """Kimi's delta attention (KDA)."""
    heads = rank.shard(heads, "heads of linear attention")
    width, inputs = heads * head_dim, [*_QKV, "self_attn.b_proj", "self_attn.f_a_proj"]
    if has_full_gate:
        fused, inputs = -((4 * width + head_dim + heads) // -16) * 16, [*inputs, "self_attn.g_proj"]
    else:
        fused = 3 * width + head_dim + heads
        rank.linear("KDA gate down", layers, head_dim, rank.hidden, "self_attn.g_a_proj")
        rank.linear("KDA gate up", layers, width, head_dim, "self_attn.g_b_proj")
    rank.linear("KDA input", layers, fused, rank.hidden, *inputs)
    rank.linear("KDA decay", layers, width, head_dim, "self_attn.f_b_proj")
    rank.output("KDA output", layers, width, "self_attn.o_proj")
    rank.draft.skip("the KDA recurrence", "it decays each channel, and gdn_decode decays a whole head")
