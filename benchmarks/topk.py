"""`kernels.router_topk` against `torch.compile` of the usual PyTorch code, alone and after Kimi-K3's projection.

The logits were just written in an engine, so they are warm. The projection's weights are cold.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.goals import Goals
from benchmarks.judge import check, cold_copies, compiled, require_gpu, side_by_side
from kernelpick import kernels
from kernelpick.kernels.ops.router_topk import OP

TOKENS = (1, 8, 32, 128)
MODELS = {
    "Kimi-K3": {"experts": 896, "top_k": 16},
    "DeepSeek-V3": {"experts": 256, "top_k": 8, "groups": 8, "top_groups": 4},
    "Step-3": {"experts": 288, "top_k": 8},
}


def peer(
    logits: Tensor, bias: Tensor, top_k: int, groups: int = 1, top_groups: int = 1, scaling: float = 1.0
) -> tuple[Tensor, Tensor]:
    """It leaves ties and the order of its results to chance, which is faster than our policy."""
    sigmoids = logits.sigmoid()
    scores = sigmoids + bias
    if top_groups < groups:
        members = scores.unflatten(1, (groups, -1))
        best = members.topk(2).values.sum(2).topk(top_groups, sorted=False).indices
        kept = torch.zeros_like(members[..., 0], dtype=torch.bool).scatter(1, best, True)
        scores = members.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    ids = scores.topk(top_k, sorted=False).indices
    weights = sigmoids.gather(1, ids)
    return ids.int(), weights / (weights.sum(1, keepdim=True) + 1e-20) * scaling


def by_id(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    ids, places = ids.sort(1)
    return ids, weights.gather(1, places)


def time_topk(model: str, tokens: int) -> dict[str, float]:
    shape = OP.spec.shape({"tokens": tokens, **MODELS[model]})
    given = OP.inputs(shape, kernels.Inputs("cuda", tokens))
    arguments = given["logits"], given["bias"], shape["top_k"], shape["groups"], shape["top_groups"]
    calls = {"ours": kernels.router_topk, "peer": compiled(peer)}
    contenders = {
        name: lambda _, call=call: call(*arguments, scaling=given["policy"].scaling) for name, call in calls.items()
    }
    for name, run in contenders.items():
        for got, wanted in zip(by_id(*run(0)), by_id(*OP.reference(**given).values()), strict=True):
            check(f"{name}, {model} at {tokens}", OP.tolerance(shape), got, wanted)
    return side_by_side(contenders, [0], laps=100)


def time_pair() -> tuple[dict[str, float], int]:
    """The times, and how many experts were compared over 200 tokens."""
    new = kernels.Inputs("cuda")
    weight, bias = new.normal((896, 7168), torch.bfloat16, std=7168**-0.5), new.normal((896,), torch.float32, std=0.1)
    calls = {
        "ours": lambda x, weight: kernels.router_topk(kernels.router_projection(x, weight), bias, 16),
        "peer": compiled(lambda x, weight: peer(functional.linear(x, weight).float(), bias, 16)),
    }
    compared = 0
    for _ in range(200):
        x = new.normal((1, 7168), torch.bfloat16)
        logits = (x.double() @ weight.double().T)[0]
        # An expert is certain if it stays ahead of the 17th with every logit moved one bf16 step against it.
        step = torch.exp2(logits.abs().log2().floor() - 7)
        certain = (logits - step).sigmoid() + bias > ((logits + step).sigmoid() + bias).topk(17).values[-1]
        compared += int(certain.sum())
        for name, call in calls.items():
            if certain[call(x, weight)[0][0]].sum() != certain.sum():
                raise SystemExit(f"{name} left out an expert whose margin is over one bf16 step")
    return side_by_side(
        {name: functools.partial(call, x) for name, call in calls.items()}, cold_copies(weight), laps=5
    ), compared


def main() -> None:
    require_gpu()
    print("model        tokens  torch.compile us  ours us  speed-up")
    goals, speedups = Goals(), []
    for model in MODELS:
        for tokens in TOKENS:
            times = time_topk(model, tokens)
            speedups.append(times["peer"] / times["ours"])
            print(f"{model:13}{tokens:6}{times['peer']:18.2f}{times['ours']:9.2f}{speedups[-1]:9.2f}x", flush=True)
    goals.at_least("least speed-up", min(speedups), 2)
    times, compared = time_pair()
    print(f"Kimi-K3 with its projection, one token: {times['peer']:.2f} us compiled, {times['ours']:.2f} us ours")
    print(f"both sides chose all {compared} of 3200 experts whose margin is over one bf16 step")
    goals.at_least("speed-up of the pair", times["peer"] / times["ours"], 1.5)
    goals.exit()


if __name__ == "__main__":
    main()
