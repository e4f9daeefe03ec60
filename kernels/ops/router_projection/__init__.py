"""The router projection of a mixture of experts: `[tokens, hidden] x [experts, hidden]`, bf16 in, fp32 out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelpick.core.errors import InputError, show
from kernelpick.core.spec.fields import Field
from kernelpick.kernels.authoring.arguments import expect_tensor
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.launch import empty
from kernelpick.kernels.authoring.op import Op, Shape
from kernelpick.kernels.authoring.tolerance import Tolerance
from kernelpick.kernels.ops.router_projection.variants import DEFAULTS, VARIANTS
from kernelpick.kernels.runtime.tracing import is_traced, opaque
from kernelpick.kernels.shared.matmul import unit_stride

__all__ = ["router_projection"]


def router_projection(x: Tensor, weight: Tensor, round_to_bf16: bool = True, out: Tensor | None = None) -> Tensor:
    """The router's logits, `x @ weight.T` summed in fp32. For inference: it records no gradient.

    >>> x, weight = torch.ones(2, 64, dtype=torch.bfloat16), torch.ones(8, 64, dtype=torch.bfloat16)
    >>> router_projection(x, weight)[0, :2]
    tensor([64., 64.])

    Args:
        x: bf16 `[tokens, hidden]`. Rows may be strided; a tensor whose rows are not dense is copied.
        weight: bf16 `[experts, hidden]`, likewise.
        round_to_bf16: Rounds each logit to the nearest bf16, as a bf16 linear layer followed by a cast does.
        out: A contiguous fp32 `[tokens, experts]` to write to.
    """
    if is_traced():
        out = x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32) if out is None else out
        _node(x, weight, round_to_bf16, out)
        return out
    expect_tensor("x", x, ("tokens", "hidden"), (torch.bfloat16,))
    tokens, hidden = x.shape
    device = x.device
    expect_tensor("weight", weight, ("experts", hidden), (torch.bfloat16,), device)
    experts = weight.shape[0]
    if type(round_to_bf16) is not bool:
        raise InputError(f"round_to_bf16 must be True or False, got {show(round_to_bf16)}")
    if out is None:
        out = empty(x, tokens, experts, torch.float32)
    else:
        expect_tensor("out", out, (tokens, experts), (torch.float32,), device, contiguous=True)
    if tokens:
        OP.dispatch(
            unit_stride(x), unit_stride(weight), out, round_to_bf16,
            tokens=tokens, hidden=hidden, experts=experts, round_to_bf16=round_to_bf16,
        )  # fmt: skip
    return out


def _project_into(x: Tensor, weight: Tensor, round_to_bf16: bool, out: Tensor) -> None:
    router_projection(x, weight, round_to_bf16, out)


_node = opaque("router_projection(Tensor x, Tensor weight, bool round_to_bf16, Tensor(a!) out) -> ()", _project_into)


def _inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    tokens, hidden, experts = shape["tokens"], shape["hidden"], shape["experts"]
    return {
        "x": new.normal((tokens, hidden), torch.bfloat16),
        "weight": new.normal((experts, hidden), torch.bfloat16, std=hidden**-0.5),
        "out": new.output((tokens, experts), torch.float32),
        "round_to_bf16": shape["round_to_bf16"],
    }


def _reference(x: Tensor, weight: Tensor, **_: Any) -> dict[str, Tensor]:
    return {"out": x.double() @ weight.double().T}


def _tolerance(shape: Shape) -> Tolerance:
    if shape["round_to_bf16"]:
        # Rounding moves a logit by half a bf16 step, and the order of summation can flip it by one.
        return Tolerance(worst=2**-7, rms=2**-8, scale=1.0, representable_in=torch.bfloat16)
    # Matrix units truncate as they accumulate, so their error grows in step with the length of the sum.
    growth = max(1.0, shape["hidden"] / 8192)
    return Tolerance(worst=2e-4 * growth, rms=5e-5 * growth, scale=1.0)


OP = Op(
    name="router_projection",
    summary="A mixture of experts' router logits: [tokens, hidden] x [experts, hidden], bf16 in, fp32 out.",
    fields=[
        Field("hidden"),
        Field("experts"),
        Field("dtype", default="bf16", choices=["bf16"]),
        Field("round_to_bf16", default=True),
    ],
    variants=VARIANTS,
    defaults=DEFAULTS,
    inputs=_inputs,
    reference=_reference,
    tolerance=_tolerance,
    cold=["weight"],
    examples=[
        *({"tokens": tokens, "hidden": 7168, "experts": 896} for tokens in (1, 16, 100, 600)),
        {"tokens": 2, "hidden": 2880, "experts": 130, "round_to_bf16": False},
        {"tokens": 7, "hidden": 1000, "experts": 37, "round_to_bf16": False},
    ],
)
