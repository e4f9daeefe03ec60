"""The gated delta net's variants and defaults. Each sees the state as `[slots, heads, V, K]`, whatever its strides."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import softplus

from kernelpick.core.spec.op import Default, Param
from kernelpick.kernels.authoring.launch import cdiv
from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.ops.gdn_decode.device import decode_rows
from kernelpick.kernels.shared import pointwise
from kernelpick.kernels.shared.aiter import gdn
from kernelpick.kernels.shared.pointwise import Config
from kernelpick.kernels.shared.selection import power_of_two


def _rows(
    config: Config, query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, a_log: Tensor,
    reads: Tensor, writes: Tensor, state: Tensor, out: Tensor, slots: int, l2norm: bool,
) -> None:  # fmt: skip
    (requests, steps, heads, value_dim), (key_heads, key_dim) = value.shape, key.shape[2:]
    block_k = power_of_two(key_dim)
    # A lane loads 16 bytes of a row, unless memory runs along V.
    line, run = (min(block_k, 64), min(block_k, 16 // state.element_size())) if state.stride(3) == 1 else (block_k, 1)
    options = {"waves_per_eu": config["waves_per_eu"]} if "waves_per_eu" in config else {}
    decode_rows(
        (cdiv(value_dim, config["block_v"]), heads, requests),
        query, key, value, a, b, dt_bias, a_log, reads, writes, state, out,
        slots, heads, heads // key_heads, int(l2norm),
        *query.stride()[:3], *key.stride()[:3], *value.stride(), *a.stride(), *b.stride(), *state.stride(),
        K=key_dim, V=value_dim, STEPS=steps, BLOCK_K=block_k, BLOCK_V=config["block_v"],
        LINE=line, RUN=run,
        **pointwise.launch_options(config), **options,
    )  # fmt: skip


def recur(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, a_log: Tensor,
    l2norm: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The states after all the steps, and the outputs, in the precision of `state [requests, heads, V, K]`."""
    q, k, v, a, b, dt_bias, a_log = (t.detach().to(state.dtype) for t in (query, key, value, a, b, dt_bias, a_log))
    if l2norm:
        q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
    q, k = (t.repeat_interleave(v.shape[2] // t.shape[2], dim=2)[..., None, :] for t in (q * q.shape[-1] ** -0.5, k))
    decay, outs = _decay(a_log.double(), a.double() + dt_bias).to(state.dtype), []
    for step in range(v.shape[1]):
        state = state * decay[:, step, :, None, None]
        delta = b[:, step, :, None].sigmoid() * (v[:, step] - (state * k[:, step]).sum(-1))
        state = state.addcmul(delta[..., None], k[:, step])
        outs.append((state * q[:, step]).sum(-1))
    return state, torch.stack(outs, dim=1)


def _decay(a_log: Tensor, x: Tensor) -> Tensor:
    """exp(-exp(a_log) * softplus(x)), by logarithms: one factor may overflow as the other vanishes."""
    return (-(a_log + x.where(x < -40, softplus(x).log())).exp()).exp()


def is_live(reads: Tensor, writes: Tensor, slots: int) -> Tensor:
    return (reads >= 0) & (reads < slots) & (writes >= 0) & (writes < slots)


def _torch(
    config: Config, query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, a_log: Tensor,
    reads: Tensor, writes: Tensor, state: Tensor, out: Tensor, slots: int, l2norm: bool,
) -> None:  # fmt: skip
    live, state = is_live(reads, writes, slots), state.detach()
    new, result = recur(state[reads * live].float(), query, key, value, a, b, dt_bias, a_log, l2norm)
    out.detach().copy_(result.where(live[:, None, None, None], out.detach()))
    # Leaving out the skipped would wait for the device. So they repeat a live request's write, or rewrite slot 0.
    sources = torch.arange(len(live), device=live.device).where(live, live.int().argmax())
    state[(writes * live)[sources]] = new[sources].to(state.dtype).where(live.any(), state[:1])


VARIANTS = [
    Variant(
        "state_rows",
        _rows,
        space={
            "block_v": [8, 4, 16, 32, 64],
            "num_warps": [1, 2, 4, 8],
            "waves_per_eu": Param([0, 4], when="backend == 'hip'"),
            **pointwise.EARLY_LAUNCH,
        },
        # Requests and heads are the grid's capped axes.
        supports="backend != 'cpu' and max(tokens, value_heads) <= 65535 and key_dim <= 1024",
        search="num_warps * wave_size <= 8 * block_v and block_v * key_dim <= 32 * num_warps * wave_size"
        " and (block_v < 2 * value_dim or block_v == 4)",
        replayable=True,
    ),
    Variant("torch", _torch),
    *gdn.VARIANTS,
]
DEFAULTS = [
    # In this order a row of memory runs along V, so a program needs more of it for whole cache lines.
    Default("state_rows", {"block_v": 32, "num_warps": 4}, "state_order == 'kv'"),
    Default("state_rows", {"num_warps": 2}, "wave_size == 32"),
    Default("state_rows", {}),
    Default("torch", {}),
]
