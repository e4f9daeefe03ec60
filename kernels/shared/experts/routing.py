"""Valid routing to tune and check with."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelpick.core.spec.fields import Field
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.op import Shape

ROUTING = Field("routing", default="uniform", choices=["uniform", "skewed"])


def draw_ids(shape: Shape, new: Inputs) -> Tensor:
    """Distinct experts for each token: evenly, or if `skewed` with the r-th most popular at a weight of 1 / r.

    The edge cases: the last expert gets every token, most of the others get none, and some slots are padding.
    """
    tokens, experts, top_k = shape["tokens"], shape["experts"], shape["top_k"]
    if new.generator is None:
        return new.empty((tokens, top_k), torch.int32)
    # Sampling without replacement, as a race of exponential clocks.
    clocks = new.empty((tokens, experts), torch.float32).exponential_(generator=new.generator)
    ranks = 1 + torch.randperm(experts, generator=new.generator, device=new.device)
    if shape["routing"] == "skewed":
        clocks *= ranks
    if new.edge_cases:
        clocks[:, ranks > min(2 * top_k, experts - 2)] += 1e9
        clocks[:, -1] = -1
    ids = clocks.topk(top_k, largest=False).indices.int()
    if new.edge_cases and top_k > 1:
        ids[0::3, -1], ids[1::3, 1] = -1, experts
    return ids
