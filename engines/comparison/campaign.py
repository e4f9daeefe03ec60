"""A campaign from the layers that an engine reported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kernelpick.core.hardware.target import Target
from kernelpick.core.spec.op import OpSpec, find_op
from kernelpick.tuner.campaign.definition import Campaign, Workload
from kernelpick.tuner.campaign.limits import MAX_NAME

# With less than this for each family, a second weight layout would starve the first.
_AMPLE_S = 120


def campaign_for(
    name: str, reported: Sequence[Mapping[str, Any]], budget_s: float, ops: Mapping[str, OpSpec], target: Target
) -> Campaign:
    """`reported` are a census's workloads."""
    is_short, workloads = budget_s < _AMPLE_S * len(reported), []
    for entry in reported:
        shape = find_op(ops, entry["op"]).alternatives(entry["shape"], target)[0] if is_short else entry["shape"]
        # A step's time grows about as the root of its tokens, so this makes a percent of any step worth the same.
        weights = [entry["layers"] / tokens**0.5 for tokens in entry["tokens"]]
        workloads.append(Workload(op=entry["op"], shape=shape, tokens=entry["tokens"], weight=weights))
    return Campaign(name=name[-MAX_NAME:], budget=budget_s, workloads=workloads)


def kernel_campaign(name: str, recorded: Sequence[Workload], budget_s: float) -> Campaign:
    """Their weights are launches, and are scaled in the same way."""
    workloads = [
        own.model_copy(update={"weight": [n / tokens**0.5 for n, tokens in zip(own.weight, own.tokens, strict=True)]})
        for own in recorded
    ]
    return Campaign(name=f"{name} kernels"[-MAX_NAME:], budget=budget_s, workloads=workloads)
