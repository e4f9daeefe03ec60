"""Step-3's gate on each attention head's output."""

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
from kernelpick.kernels.ops.attention_head_gate.device import gate_heads
from kernelpick.kernels.runtime.tracing import is_traced, opaque
from kernelpick.kernels.shared import pointwise
from kernelpick.kernels.shared.pointwise import Config
from kernelpick.kernels.shared.selection import power_of_two

__all__ = ["attention_head_gate"]


def attention_head_gate(attn: Tensor, gate: Tensor) -> Tensor:
    """`attn[..., h, d] * sigmoid(gate[..., h])`, worked out in fp32 and given in `attn`'s dtype.

    >>> attention_head_gate(torch.ones(2, 3), torch.tensor([0.0, torch.inf]))
    tensor([[0.5000, 0.5000, 0.5000],
            [1.0000, 1.0000, 1.0000]])

    Args:
        attn: fp32, fp16 or bf16 `[..., heads, head_dim]`.
        gate: `[..., heads]`, of any of those dtypes.
    """
    if is_traced():
        return _node(attn, gate)  # type: ignore[no-any-return]
    rows, gates = pointwise.as_rows("attn", attn, kept=2), pointwise.as_rows("gate", gate)
    expect_tensor("attn", rows, ("tokens", "heads", "head_dim"), FLOATS)
    if gate.shape != attn.shape[:-1]:
        raise InputError(f"gate must have shape {list(attn.shape[:-1])}, one for each head, got {list(gate.shape)}")
    tokens, heads, head_dim = rows.shape
    expect_tensor("gate", gates, (tokens, heads), FLOATS, attn.device)
    out = rows.new_empty(rows.shape)
    if out.numel():
        OP.dispatch(rows, gates, out, tokens=tokens, heads=heads, head_dim=head_dim, dtype=FLOAT_NAMES[out.dtype])
    return out if rows is attn else out.view(attn.shape)


_node = opaque(
    "attention_head_gate(Tensor attn, Tensor gate) -> Tensor",
    attention_head_gate,
    lambda attn, _: attn.new_empty(attn.shape),
)


def _stream(config: Config, attn: Tensor, gate: Tensor, out: Tensor) -> None:
    tokens, heads, head_dim = out.shape
    block_d = power_of_two(head_dim)
    block_h = max(1, config["block"] // block_d)
    gate_heads(
        (cdiv(tokens * heads, block_h), 1, 1), attn, gate, out, tokens, attn.stride(0), attn.stride(1), gate.stride(0),
        H=heads, D=head_dim, BLOCK_H=block_h, BLOCK_D=block_d, **pointwise.launch_options(config),
    )  # fmt: skip


def _torch(config: Config, attn: Tensor, gate: Tensor, out: Tensor) -> None:
    torch.mul(attn.detach(), gate.detach().float().sigmoid()[..., None], out=out)


def _inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    size, dtype = (shape["tokens"], shape["heads"], shape["head_dim"]), FLOAT_DTYPES[shape["dtype"]]
    return {
        "attn": new.normal(size, dtype),
        "gate": new.normal(size[:2], dtype, std=2.0),
        "out": new.output(size, dtype),
    }


_ROW = "heads * head_dim"
OP = Op(
    name="attention_head_gate",
    summary="Scales each head of attn [tokens, heads, head_dim] by the sigmoid of its gate [tokens, heads].",
    fields=[Field("heads"), Field("head_dim"), pointwise.dtype_field("bf16")],
    variants=[pointwise.streaming_variant(_stream, _ROW, "head_dim <= 4096"), Variant("torch", _torch)],
    defaults=[*pointwise.streaming_defaults(_ROW), Default("torch", {})],
    inputs=_inputs,
    reference=lambda attn, gate, out: {"out": attn.double() * gate.double().sigmoid()[..., None]},
    tolerance=pointwise.one_rounding,
    cold=["attn", "out"],
    examples=[
        {"tokens": 1, "heads": 64, "head_dim": 128},
        {"tokens": 37, "heads": 96, "head_dim": 128, "dtype": "fp16"},
        {"tokens": 7, "heads": 5, "head_dim": 80, "dtype": "fp32"},
    ],
)
