"""The mixture of experts built from `triton_kernels`, set up for Hopper as vLLM 0.21 does it.

The package is not PyPI's `triton-kernels`. Take `python/triton_kernels` from Triton 3.6's source, or
`vllm/third_party/triton_kernels` from the vLLM 0.21.0 wheel, and put its parent folder on `PYTHONPATH`.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

try:
    from triton_kernels import matmul_ogs as ogs
    from triton_kernels import swiglu, tensor, topk
    from triton_kernels.matmul_ogs_details import opt_flags
    from triton_kernels.tensor_details import layout
except ImportError as error:
    sys.exit(f"error: {error}\n{__doc__}")

FLAGS = {"default": {}, "vLLM": {"split_k": 1}}


@contextlib.contextmanager
def flags(name: str) -> Iterator[None]:
    opt_flags.update_opt_flags_constraints(FLAGS[name])
    try:
        yield
    finally:
        opt_flags.reset_opt_flags_constraints()


@dataclass(frozen=True)
class Weights:
    values: Any
    precision: Any

    @classmethod
    def of(cls, w: Tensor, scale: Tensor) -> Weights:
        value_layout, value_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        scale_layout, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
        values = tensor.convert_layout(tensor.wrap_torch_tensor(w.mT, dtype=tensor.FP4), value_layout, **value_options)
        scales = tensor.convert_layout(tensor.wrap_torch_tensor(scale.mT), scale_layout, **scale_options)
        return cls(values, ogs.PrecisionConfig(weight_scale=scales))


class Routing:
    """The softmax top-k of some logits, sorted."""

    def __init__(self, logits: Tensor, top_k: int) -> None:
        chosen = topk.topk(logits, top_k)
        sorting = chosen.mask_metadata
        self.ids, self.weights, self.order = chosen.indx, chosen.vals, sorting.col_sorted_indx
        ragged = tensor.make_ragged_tensor_metadata(sorting.col_sum, len(self.order))
        gammas = self.weights.flatten()[self.order]
        self.data = ogs.RoutingData(gammas, ragged.slice_sizes, logits.shape[1], top_k, ragged)
        self.gather = ogs.GatherIndx(self.order, sorting.row_sorted_indx)
        self.scatter = ogs.ScatterIndx(sorting.row_sorted_indx, self.order)


def stage1(x: Tensor, weights: Weights, bias: Tensor, routing: Routing) -> Tensor:
    """gpt-oss's activation, on alternating gate and up rows. The result's rows are in expert order."""
    activation = ogs.FusedActivation(
        ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"), reduction_n=2), (1.702, 7.0)
    )
    return ogs.matmul_ogs(
        x, weights.values, bias, routing.data,
        gather_indx=routing.gather, precision_config=weights.precision, fused_activation=activation,
    )  # fmt: skip


def stage2(a: Tensor, weights: Weights, bias: Tensor, routing: Routing) -> Tensor:
    return ogs.matmul_ogs(
        a, weights.values, bias, routing.data,
        scatter_indx=routing.scatter, precision_config=weights.precision, gammas=routing.data.gate_scal,
    )  # fmt: skip
