"""The sigmoid router's variants and defaults."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from kernelpick.core.spec.op import Default
from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.ops.router_scores import scores_of
from kernelpick.kernels.ops.router_topk.device import select_experts
from kernelpick.kernels.shared import pointwise
from kernelpick.kernels.shared.pointwise import Config
from kernelpick.kernels.shared.selection import largest, power_of_two


class Policy(NamedTuple):
    groups: int
    top_groups: int
    renormalize: bool
    scaling: float


def group_merits(scores: Tensor, groups: int, has_bias: bool) -> Tensor:
    members: Tensor = scores.unflatten(1, (groups, -1))
    return members.topk(min(1 + has_bias, members.shape[2])).values.sum(2)


def eligible_scores(logits: Tensor, bias: Tensor | None, policy: Policy, dtype: torch.dtype) -> Tensor:
    """The scores, with minus infinity outside the best groups."""
    scores = scores_of(logits, bias, dtype)
    if policy.top_groups < policy.groups:
        best = largest(group_merits(scores, policy.groups, bias is not None), policy.top_groups)
        dropped = scores.new_ones((len(scores), policy.groups), dtype=torch.bool).scatter_(1, best, False)
        scores.unflatten(1, (policy.groups, -1)).masked_fill_(dropped[..., None], -torch.inf)
    return scores


def route(logits: Tensor, bias: Tensor | None, policy: Policy, top_k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    ids = largest(eligible_scores(logits, bias, policy, dtype), top_k)
    weights = logits.detach().gather(1, ids).to(dtype).sigmoid().nan_to_num(0)
    if policy.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return ids, weights * policy.scaling


def _triton(
    method: str, config: Config, logits: Tensor, bias: Tensor | None, policy: Policy, ids: Tensor, weights: Tensor
) -> None:
    (tokens, experts), top_k = logits.shape, ids.shape[1]
    size = experts // policy.groups
    slots = power_of_two(max(top_k, 2))
    select_experts(
        (tokens, 1, 1), logits, bias, ids, weights, logits.stride(0), int(policy.renormalize), policy.scaling,
        SIZE=size, GROUPS=policy.groups, TOP_GROUPS=policy.top_groups, TOP_K=top_k, METHOD=method,
        BLOCK_G=power_of_two(policy.groups), BLOCK_S=power_of_two(max(size, 2)), SLOTS=slots,
        **pointwise.launch_options(config),
    )  # fmt: skip


def _torch(config: Config, logits: Tensor, bias: Tensor | None, policy: Policy, ids: Tensor, weights: Tensor) -> None:
    for out, result in zip((ids, weights), route(logits, bias, policy, ids.shape[1], torch.float32), strict=True):
        out.copy_(result)


VARIANTS = [
    *(
        Variant(
            method,
            functools.partial(_triton, method),
            space={"num_warps": [1, 2, 4, 8], **pointwise.EARLY_LAUNCH},
            supports="backend != 'cpu' and experts <= 4096 and groups <= 128",
            search="num_warps == 1 or num_warps * wave_size <= experts",
            replayable=True,
        )
        for method in ("one_by_one", "bitonic")
    ),
    Variant("torch", _torch),
]
DEFAULTS = [
    Default("one_by_one", {}, "experts <= 16 * wave_size"),
    Default("bitonic", {"num_warps": 8}),
    Default("torch", {}),
]
