"""Weights and sortings as the plain arguments that a node of a compiled graph can take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kernelpick.kernels.shared.mxfp4.layouts import Form
from kernelpick.kernels.shared.mxfp4.weights import Mxfp4Weights

WEIGHTS = "Tensor codes, Tensor scales, str layout, SymInt n, SymInt k, bool interleaved, bool wide"


def flatten(weights: Mxfp4Weights) -> tuple[Any, ...]:
    return weights.codes, weights.scales, *weights.form


def unflatten(codes: Tensor, scales: Tensor, *form: Any) -> Mxfp4Weights:
    return Mxfp4Weights(codes, scales, Form(*form))


def tensors_of(sorting: Any) -> Sequence[Tensor]:
    return [] if sorting is None else [sorting.topk_ids, sorting.order, sorting.tiles]
