"""A dense linear layer: `[tokens, k] x [n, k]`, plus an optional bias, in bf16 or fp16."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelpick.core.spec.fields import Field
from kernelpick.kernels.authoring.arguments import expect_tensor
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.launch import empty
from kernelpick.kernels.authoring.op import Op, Shape
from kernelpick.kernels.authoring.tolerance import Tolerance
from kernelpick.kernels.ops.gemm.variants import DEFAULTS, VARIANTS
from kernelpick.kernels.runtime.tracing import is_traced, opaque
from kernelpick.kernels.shared.matmul import unit_stride

__all__ = ["gemm"]

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_ALLOWED = tuple(_NAMES)


def gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, summed in fp32 and given in `x`'s dtype. For inference: it records no gradient.

    >>> gemm(torch.ones(2, 3, 64, dtype=torch.bfloat16), torch.ones(8, 64, dtype=torch.bfloat16)).shape
    torch.Size([2, 3, 8])

    Args:
        x: bf16 or fp16 `[..., k]`. Rows may be strided; a tensor whose rows are not dense is copied.
        weight: `[n, k]` of the same dtype, likewise.
        bias: `[n]` of the same dtype.
    """
    if is_traced():
        return _node(x, weight, bias)  # type: ignore[no-any-return]
    if isinstance(x, Tensor) and x.dim() not in (0, 2):
        return gemm(x.reshape(x.shape[:-1].numel(), x.shape[-1]), weight, bias).view(*x.shape[:-1], len(weight))
    expect_tensor("x", x, ("tokens", "k"), _ALLOWED)
    (tokens, k), dtype, device = x.shape, x.dtype, x.device
    expect_tensor("weight", weight, ("n", k), (dtype,), device)
    n = weight.shape[0]
    if bias is not None:
        expect_tensor("bias", bias, (n,), (dtype,), device)
        bias = bias.contiguous()
    out = empty(x, tokens, n, dtype)
    if tokens:
        OP.dispatch(
            unit_stride(x), unit_stride(weight), bias, out,
            tokens=tokens, n=n, k=k, dtype=_NAMES[dtype], bias=bias is not None,
        )  # fmt: skip
    return out


_node = opaque(
    "gemm(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    gemm,
    lambda x, weight, _: x.new_empty((*x.shape[:-1], weight.shape[0])),
)


def _inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    tokens, n, k, dtype = shape["tokens"], shape["n"], shape["k"], _DTYPES[shape["dtype"]]
    return {
        "x": new.normal((tokens, k), dtype),
        "weight": new.normal((n, k), dtype, std=k**-0.5),
        "bias": new.normal((n,), dtype) if shape["bias"] else None,
        "out": new.output((tokens, n), dtype),
    }


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> dict[str, Tensor]:
    product = x.double() @ weight.double().T
    return {"out": product if bias is None else product + bias.double()}


def _tolerance(shape: Shape) -> Tolerance:
    # Two steps of the dtype: BLAS libraries may round before adding the bias or the parts of a split along K.
    step = torch.finfo(_DTYPES[shape["dtype"]]).eps
    return Tolerance(worst=2 * step, rms=step, scale=1.0)


OP = Op(
    name="gemm",
    summary="A dense linear layer: [tokens, k] x [n, k], plus an optional bias, in bf16 or fp16.",
    fields=[
        Field("n"),
        Field("k"),
        Field("dtype", default="bf16", choices=list(_DTYPES)),
        Field("bias", default=False),
    ],
    variants=VARIANTS,
    defaults=DEFAULTS,
    inputs=_inputs,
    reference=_reference,
    tolerance=_tolerance,
    cold=["weight"],
    examples=[
        *({"tokens": tokens, "n": 1024, "k": 2048} for tokens in (1, 600)),
        {"tokens": 100, "n": 2880, "k": 2880, "bias": True},
        {"tokens": 40, "n": 256, "k": 288},  # AMD's default tile of 64 leaves a masked load into LDS.
        {"tokens": 7, "n": 130, "k": 1000, "dtype": "fp16", "bias": True},
    ],
)
