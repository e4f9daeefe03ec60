"""The ops that only stream memory, against `torch.compile` and a plain copy that moves as many bytes.

Each call in a graph has its own inputs and its own output.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.goals import Goals
from benchmarks.judge import check, cold_count, compiled, require_gpu, side_by_side
from kernelpick import kernels
from kernelpick.kernels import Tolerance

TOKENS = (1, 128, 4096)
NOISE = 0.02
_MAX_TURNS = 200


class Case(NamedTuple):
    """`sizes` are the inputs', with None for the tokens."""

    ours: Callable[..., Tensor]
    peer: Callable[..., Tensor]
    sizes: list[tuple[int | None, ...]]
    dtype: torch.dtype = torch.bfloat16


def _head_gate(heads: int) -> Case:
    return Case(
        kernels.attention_head_gate,
        lambda attn, gate: (attn * gate.float().sigmoid()[..., None]).to(attn.dtype),
        [(None, heads, 128), (None, heads)],
    )


CASES = {
    "router_scores, 896": Case(
        kernels.router_scores, lambda logits, bias: logits.sigmoid() + bias, [(None, 896), (896,)], torch.float32
    ),
    "clamped_swiglu, 3072": Case(
        functools.partial(kernels.clamped_swiglu, limit=7.0),
        lambda gate, up: (functional.silu(gate.float()).clamp(max=7) * up.float().clamp(-7, 7)).to(gate.dtype),
        [(None, 3072)] * 2,
    ),
    "attention_head_gate, 64": _head_gate(64),
    "attention_head_gate, 96": _head_gate(96),
    "pack_query, 32 / 8": Case(
        functools.partial(kernels.pack_query, kv_heads=8),
        lambda q: q.view(-1, 8, 2, 2, 128).transpose(0, 1).clone(memory_format=torch.contiguous_format),
        [(None, 32, 128)],
    ),
    "unpack_query, 32 / 8": Case(
        functools.partial(kernels.unpack_query, heads=32, head_dim=128),
        lambda packed: packed.transpose(0, 1).clone(memory_format=torch.contiguous_format).flatten(1, 3),
        [(8, None, 2, 2, 128)],
    ),
}


def time_case(case: Case, tokens: int) -> dict[str, float]:
    new, step = kernels.Inputs("cuda", tokens), max(torch.finfo(case.dtype).eps, 1e-6)
    inputs = [new.normal([size or tokens for size in sizes], case.dtype, std=4.0) for sizes in case.sizes]
    calls, wanted = {"ours": case.ours, "peer": compiled(case.peer)}, case.peer(*(tensor.double() for tensor in inputs))
    for name, call in calls.items():
        check(f"{name} at {tokens}", Tolerance(step, step), call(*inputs), wanted)
    moved = sum(tensor.nbytes for tensor in (*inputs, case.ours(*inputs)))
    turns = [
        ([tensor.clone() for tensor in inputs], new.integers((moved // 8,), torch.int32, 0, 2**30))
        for _ in range(min(_MAX_TURNS, cold_count(moved // 2)))
    ]
    outputs: list[Any] = []  # Or the allocator would give every call the same one, which would stay in the cache.
    contenders = {name: lambda turn, call=call: outputs.append(call(*turn[0])) for name, call in calls.items()}
    return side_by_side(contenders | {"copy": lambda turn: outputs.append(turn[1].clone())}, turns)


def main() -> None:
    require_gpu()
    print(f"{'':26}tokens  torch.compile us  copy us  ours us")
    over_peer, over_copy = [], []
    for name, case in CASES.items():
        for tokens in TOKENS:
            times = time_case(case, tokens)
            over_peer.append(times["ours"] / times["peer"])
            print(f"{name:26}{tokens:6}{times['peer']:18.2f}{times['copy']:9.2f}{times['ours']:9.2f}", flush=True)
        over_copy.append(times["ours"] / times["copy"])
    goals = Goals()
    goals.at_most("time over torch.compile's, at worst", max(over_peer), 1 + NOISE)
    goals.at_most(f"time over the copy's at {TOKENS[-1]} tokens, at worst", max(over_copy), 1.1)
    goals.exit()


if __name__ == "__main__":
    main()
