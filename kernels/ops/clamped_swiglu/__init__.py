"""SwiGLU with a limit, as Step-3 or as gpt-oss has it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelpick.core.errors import InputError
from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.op import Default
from kernelpick.kernels.authoring.arguments import FLOAT_DTYPES, FLOAT_NAMES, FLOATS, expect_tensor
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.launch import cdiv
from kernelpick.kernels.authoring.op import Op, Shape, Variant
from kernelpick.kernels.ops.clamped_swiglu.device import activate_block
from kernelpick.kernels.runtime.tracing import is_traced, opaque
from kernelpick.kernels.shared import pointwise
from kernelpick.kernels.shared.activation import activate, limit_for
from kernelpick.kernels.shared.pointwise import Config

__all__ = ["clamped_swiglu"]


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float | None, *, activation: str = "step3") -> Tensor:
    """`min(silu(gate), limit) * clip(up, -limit, limit)`, worked out in fp32 and given in the inputs' dtype.

    >>> clamped_swiglu(torch.tensor([50.0, 0.0]), torch.tensor([-9.0, 1.0]), 7.0)
    tensor([-49.,   0.])

    Args:
        gate, up: fp32, fp16 or bf16 `[..., width]`. The two halves of one tensor are read without a copy.
        limit: Zero or less is no limit, which gives plain SwiGLU.
        activation: `gpt_oss` gives `g * sigmoid(1.702 * g) * (clip(up) + 1)` instead, with `g = min(gate, limit)`.
    """
    if is_traced():
        return _node(gate, up, limit, activation)  # type: ignore[no-any-return]
    gates, ups = pointwise.as_rows("gate", gate), pointwise.as_rows("up", up)
    expect_tensor("gate", gates, ("tokens", "width"), FLOATS)
    if up.shape != gate.shape:
        raise InputError(f"up must have gate's shape, {list(gate.shape)}, got {list(up.shape)}")
    expect_tensor("up", ups, gates.shape, (gate.dtype,), gate.device)
    ACTIVATION.check(activation)
    clamp, out = limit_for(activation, limit), gates.new_empty(gates.shape)
    if out.numel():
        OP.dispatch(
            gates, ups, activation, clamp, out,
            tokens=len(out), width=out.shape[1], dtype=FLOAT_NAMES[out.dtype], activation=activation,
        )  # fmt: skip
    return out if gates is gate else out.view(gate.shape)


_node = opaque(
    "clamped_swiglu(Tensor gate, Tensor up, float? limit, str activation) -> Tensor",
    lambda gate, up, limit, activation: clamped_swiglu(gate, up, limit, activation=activation),
    lambda gate, *_: gate.new_empty(gate.shape),
)


def _stream(config: Config, gate: Tensor, up: Tensor, activation: str, limit: float, out: Tensor) -> None:
    activate_block(
        (cdiv(out.numel(), config["block"]), 1, 1), gate, up, out, len(out), gate.stride(0), up.stride(0), limit,
        N=out.shape[1], ACTIVATION=activation, BLOCK=config["block"], **pointwise.launch_options(config),
    )  # fmt: skip


def _torch(config: Config, gate: Tensor, up: Tensor, activation: str, limit: float, out: Tensor) -> None:
    out.copy_(activate(activation, gate.detach().float(), up.detach().float(), limit))


def _inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    size, dtype = (shape["tokens"], shape["width"]), FLOAT_DTYPES[shape["dtype"]]
    gate, up = (new.normal(size, dtype, std=5.0) for _ in range(2))
    if new.edge_cases:
        gate[0::2, 0], up[1::2, 0], gate[:, -1] = torch.nan, torch.nan, -200.0
    return {"gate": gate, "up": up, "activation": shape["activation"], "limit": 7.0, "out": new.output(size, dtype)}


def _reference(gate: Tensor, up: Tensor, activation: str, limit: float, out: Tensor) -> dict[str, Tensor]:
    return {"out": activate(activation, gate.double(), up.double(), limit)}


ACTIVATION = Field("activation", default="step3", choices=["step3", "gpt_oss"])
OP = Op(
    name="clamped_swiglu",
    summary="SwiGLU of gate and up [tokens, width] with a limit, by Step-3's formula or by gpt-oss's.",
    fields=[Field("width"), pointwise.dtype_field("bf16"), ACTIVATION],
    variants=[pointwise.streaming_variant(_stream, "width"), Variant("torch", _torch)],
    defaults=[*pointwise.streaming_defaults("width"), Default("torch", {})],
    inputs=_inputs,
    reference=_reference,
    tolerance=pointwise.one_rounding,
    cold=["gate", "up", "out"],
    examples=[
        {"tokens": 1, "width": 3072},
        {"tokens": 100, "width": 2880, "activation": "gpt_oss", "dtype": "fp16"},
        {"tokens": 7, "width": 1001, "dtype": "fp32"},
    ],
)
