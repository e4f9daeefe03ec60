"""The gated activations, as PyTorch formulas. `device.py` has the same in Triton."""

from __future__ import annotations

import math
from numbers import Real

import torch
from torch import Tensor

from kernelpick.core.errors import InputError, show

ACTIVATIONS = ("silu", "step3", "gpt_oss", "situ")
GPT_OSS_LIMIT = 7.0


def activate(activation: str, gate: Tensor, up: Tensor, limit: float) -> Tensor:
    """In the precision of `gate` and `up`. Without a limit, `limit` is infinite."""
    if activation == "situ":
        return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * (25 * torch.tanh(up / 25))
    if activation == "silu":
        return gate * torch.sigmoid(gate) * up
    up = up.clamp(-limit, limit)
    if activation == "step3":
        return (gate * torch.sigmoid(gate)).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def limit_for(activation: str, limit: float | None) -> float:
    """A caller's limit as the formulas take it. Zero or less is no limit; gpt-oss's is 7 unless one is given."""
    if limit is None:
        return GPT_OSS_LIMIT if activation == "gpt_oss" else math.inf
    if not isinstance(limit, float | int | Real) or isinstance(limit, bool) or limit != limit:
        raise InputError(f"limit must be a number, got {show(limit)}")
    if limit > 0 and activation in ("silu", "situ"):
        raise InputError(
            f"the activation {activation} has no limit, got {limit}. For a clamped SiLU use step3 or gpt_oss"
        )
    return float(limit) if 0 < limit < 1e38 else math.inf
