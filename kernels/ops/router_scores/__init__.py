"""The scores that a sigmoid router selects by."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.op import Default
from kernelpick.kernels.authoring.arguments import FLOAT_DTYPES, FLOAT_NAMES, FLOATS, dense, expect_tensor
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.launch import cdiv
from kernelpick.kernels.authoring.op import Op, Shape, Variant
from kernelpick.kernels.authoring.tolerance import Tolerance
from kernelpick.kernels.ops.router_scores.device import score_block
from kernelpick.kernels.runtime.tracing import is_traced, opaque
from kernelpick.kernels.shared import pointwise
from kernelpick.kernels.shared.pointwise import Config

__all__ = ["router_scores"]


def router_scores(logits: Tensor, bias: Tensor | None) -> Tensor:
    """`sigmoid(logits) + bias` in fp32, with minus infinity in place of NaN, so that such an expert ranks last.

    >>> router_scores(torch.tensor([[0.0, torch.nan]]), torch.tensor([0.25, 0.0]))
    tensor([[0.7500,   -inf]])

    Args:
        logits: fp32, fp16 or bf16 `[..., experts]`.
        bias: `[experts]`, of any of those dtypes.
    """
    if is_traced():
        return _node(logits, bias)  # type: ignore[no-any-return]
    rows = pointwise.as_rows("logits", logits)
    expect_tensor("logits", rows, ("tokens", "experts"), FLOATS)
    tokens, experts = rows.shape
    if bias is not None:
        expect_tensor("bias", bias, (experts,), FLOATS, rows.device)
    out = rows.new_empty((tokens, experts), dtype=torch.float32)
    if out.numel():
        OP.dispatch(rows, dense(bias), out, tokens=tokens, experts=experts, dtype=FLOAT_NAMES[rows.dtype])
    return out if rows is logits else out.view(logits.shape)


_node = opaque(
    "router_scores(Tensor logits, Tensor? bias) -> Tensor",
    router_scores,
    lambda logits, _: logits.new_empty(logits.shape, dtype=torch.float32),
)


def scores_of(logits: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    scores = logits.detach().to(dtype).sigmoid()
    if bias is not None:
        scores += bias.detach()
    return scores.nan_to_num_(-torch.inf, torch.inf, -torch.inf)


def _stream(config: Config, logits: Tensor, bias: Tensor | None, out: Tensor) -> None:
    score_block(
        (cdiv(out.numel(), config["block"]), 1, 1), logits, bias, out, len(out), logits.stride(0),
        E=out.shape[1], BLOCK=config["block"], **pointwise.launch_options(config),
    )  # fmt: skip


def _torch(config: Config, logits: Tensor, bias: Tensor | None, out: Tensor) -> None:
    out.copy_(scores_of(logits, bias, torch.float32))


def _inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    size = shape["tokens"], shape["experts"]
    logits = new.normal(size, FLOAT_DTYPES[shape["dtype"]], std=2.0)
    if new.edge_cases:
        logits[0::3, 0], logits[1::3, 0], logits[:, -1] = torch.nan, torch.inf, -200.0
    return {"logits": logits, "bias": new.normal(size[1:], torch.float32, 0.1), "out": new.output(size, torch.float32)}


OP = Op(
    name="router_scores",
    summary="A sigmoid router's scores: sigmoid(logits [tokens, experts]) + bias, in fp32.",
    fields=[Field("experts"), pointwise.dtype_field("fp32")],
    variants=[pointwise.streaming_variant(_stream, "experts"), Variant("torch", _torch)],
    defaults=[*pointwise.streaming_defaults("experts"), Default("torch", {})],
    inputs=_inputs,
    reference=lambda logits, bias, out: {"out": scores_of(logits, bias, torch.float64)},
    tolerance=lambda shape: Tolerance(worst=2e-6, rms=1e-6, scale=0.5),
    cold=["logits", "out"],
    examples=[{"tokens": 1, "experts": 896}, {"tokens": 2001, "experts": 37, "dtype": "bf16"}],
)
