"""Choosing each token's experts: descending score, the lower id first in a tie, and NaN as minus infinity."""

from __future__ import annotations

import torch
from torch import Tensor

MAX_TOP_K = 64


def largest(scores: Tensor, count: int) -> Tensor:
    """The places of each row's `count` largest. `topk` leaves ties to chance, so this sorts."""
    return scores.where(~scores.isnan(), -torch.inf).sort(dim=-1, descending=True, stable=True).indices[..., :count]


def power_of_two(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << (size - 1).bit_length()
