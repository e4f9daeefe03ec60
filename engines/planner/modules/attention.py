"""Attention and the recurrences, each known by its projections' names, and taken only if their shapes fit."""

from __future__ import annotations

from kernelpick.engines.planner import names
from kernelpick.engines.planner.blocks import attention as blocks
from kernelpick.engines.planner.modules.block import Block, Matrix, matrix_of
from kernelpick.engines.planner.rank import Rank

_NONE = Matrix(0, 0, False)
_GATES = ("g_proj", "gate_proj")
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")


def take_attention(rank: Rank, block: Block) -> None:
    if "cross" in block.path or "encoder" in block.path:
        return
    if block.find("kv_b_proj"):
        _latent(rank, block)
    elif block.find("in_proj_qkvz", "in_proj_qkv"):
        _gated_delta_net(rank, block)
    elif block.find("g_a_proj"):
        _channel_delta_net(rank, block)
    elif block.find("in_proj"):
        _state_space(rank, block)
    elif block.find(*names.QUERY, *names.QKV) and not hasattr(block.module, "conv1d"):
        _grouped(rank, block)


def _fits(block: Block, **shapes: tuple[int, int]) -> bool:
    """Takes these projections if all have these shapes and no bias."""
    if fits := all(block.find(name) == (*shape, False) for name, shape in shapes.items()):
        block.take(*shapes)
    return fits


def _grouped(rank: Rank, block: Block) -> None:
    query, key, value = (block.find(*some) or _NONE for some in (names.QUERY, ["k_proj"], ["v_proj"]))
    fused, output = block.find(*names.QKV), block.find(*names.OUTPUT)
    if not output or {(fused or query).k, key.k or rank.hidden, output.n} != {rank.hidden}:
        return
    key_dim = block.size("head_dim", "head_size") or (block.size(*_HEADS) and output.k // block.size(*_HEADS))
    if not key_dim or not (fused or key.n or len(block.matrices) == 2):
        return
    if fused:
        query, key = fused._replace(n=output.k), fused._replace(n=(fused.n - output.k) // 2)
    # An engine loads the keys' weights for values that have none.
    kv_heads, values = key.n // key_dim, value.n or key.n
    value_dim = values // kv_heads if kv_heads else key_dim
    heads = output.k // value_dim
    is_whole = (key.n, values, output.k) == (kv_heads * key_dim, kv_heads * value_dim, heads * value_dim)
    if not is_whole or query.n not in (heads * key_dim, 2 * heads * key_dim):
        return
    sizes = blocks.Grouped(heads, kv_heads, query.n // heads, key_dim, value_dim, query.bias or key.bias, output.bias)
    blocks.grouped(rank, block.layers, sizes)
    block.take(*names.QUERY, "k_proj", "v_proj", *names.QKV, *names.OUTPUT)
    _gate(rank, block, heads, value_dim)


def _gate(rank: Rank, block: Block, heads: int, value_dim: int) -> None:
    if (gate := block.find(*_GATES)) in ((heads, rank.hidden, False), (heads * value_dim, rank.hidden, False)):
        blocks.output_gate(rank, block.layers, heads, value_dim, per_head=gate == (heads, rank.hidden, False))
        block.take(*_GATES)


def _latent(rank: Rank, block: Block) -> None:
    q_rank, kv_rank = (block.find("q_a_proj") or _NONE).n, block.matrices["kv_b_proj"].k
    heads, hidden = block.size(*_HEADS), rank.hidden
    plain, rotary, value = (block.size(f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v"))
    queries = heads * (plain + rotary)
    shapes = {"q_a_proj": (q_rank, hidden), "q_b_proj": (queries, q_rank)} if q_rank else {"q_proj": (queries, hidden)}
    shapes |= {"kv_a_proj_with_mqa": (kv_rank + rotary, hidden), "kv_b_proj": (heads * (plain + value), kv_rank)}
    if _fits(block, **shapes, o_proj=(hidden, heads * value)):
        blocks.latent(rank, block.layers, blocks.Latent(heads, q_rank, kv_rank, plain, rotary, value))
        _gate(rank, block, heads, value)


def _gated_delta_net(rank: Rank, block: Block) -> None:
    sizes = [block.size(name) for name in ("num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim")]
    keys, values, heads = sizes[0] * sizes[2], sizes[1] * sizes[3], sizes[1]
    for rows in (
        {"qkvz": 2 * keys + 2 * values, "ba": 2 * heads},
        {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads},
    ):
        shapes = {f"in_proj_{name}": (n, rank.hidden) for name, n in rows.items()}
        if _fits(block, **shapes, out_proj=(rank.hidden, values)):
            blocks.gated_delta_net(rank, block.layers, *sizes)


def _channel_delta_net(rank: Rank, block: Block) -> None:
    heads, head_dim, hidden = block.size(*_HEADS), block.size("head_dim"), rank.hidden
    width, decay = heads * head_dim, getattr(block.module, "forget_gate", None)
    low_rank = [matrix_of(getattr(decay, name, None)) for name in ("f_a_proj", "f_b_proj")]
    shapes = dict.fromkeys(("q_proj", "k_proj", "v_proj"), (width, hidden))
    shapes |= {"b_proj": (heads, hidden), "g_a_proj": (head_dim, hidden), "g_b_proj": (width, head_dim)}
    if low_rank == [block.find("g_a_proj"), block.find("g_b_proj")] and _fits(block, **shapes, o_proj=(hidden, width)):
        blocks.channel_delta_net(rank, block.layers, heads, head_dim, has_full_gate=False)
        block.inner_taken.add("forget_gate")


def _state_space(rank: Rank, block: Block) -> None:
    """Mamba, Mamba 2, or a gated short convolution."""
    first, last, layers = block.matrices["in_proj"], block.find("out_proj"), block.layers
    if not last or (first.k, last.n) != (rank.hidden, rank.hidden):
        return
    heads, groups, state = block.size("num_heads"), block.size("n_groups"), block.size("ssm_state_size")
    selection, step = block.find("x_proj"), block.find("dt_proj")
    is_mamba2 = groups and first.n == 2 * last.k + 2 * groups * state + heads
    is_mamba = selection and step and first.n == 2 * last.k == 2 * selection.k == 2 * step.n
    if not (is_mamba or is_mamba2 or first.n == 3 * last.k):
        return
    part = "Mamba" if is_mamba or is_mamba2 else "convolution"
    width = rank.shard(last.k, f"channels of the {part} layers")
    rows = first.n // last.k * width
    if is_mamba2:
        rows = 2 * width + 2 * rank.shard_or_copy(groups, "Mamba groups") * state + rank.shard(heads, "Mamba heads")
    rank.linear(f"{part} input", layers, rows, rank.hidden, "mamba.in_proj", bias=first.bias)
    if is_mamba and selection and step:
        rank.output("Mamba selection", layers, width, "mamba.x_proj", n=selection.n)
        # The scan adds this one's bias.
        rank.linear("Mamba step", layers, width, step.k, "mamba.dt_proj")
        block.take("x_proj", "dt_proj")
    rank.output(f"{part} output", layers, width, "mamba.out_proj", bias=last.bias)
    block.take("in_proj", "out_proj")
    rank.draft.skip("scans and convolutions", "there is no op for them")
