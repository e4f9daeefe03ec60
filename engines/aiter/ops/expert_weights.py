"""A fused MoE's inputs in each of AITER's quantisations and layouts, and what they should give."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kernelpick.core.values import Values
from kernelpick.engines.aiter.ops import mx
from kernelpick.engines.aiter.ops.table_op import FP8, dtype_of, leave_unless, scales
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.op import Shape
from kernelpick.kernels.authoring.tensors import unpack_fp4
from kernelpick.kernels.authoring.tolerance import Tolerance

FP4, INT4, INT8, BF16 = "torch.float4_e2m1fn_x2", "torch.int4", "torch.int8", "torch.bfloat16"
MX, BLOCKS = "QuantType.per_1x32", "QuantType.per_1x128"
SITU_BETA, SITU_LINEAR_BETA = 4.0, 25.0
_BLOCK = 128
# The dtypes of the activations and of the weights, for each kind of scale.
_EIGHT_BITS = [(dtype, dtype) for dtype in (*FP8, INT8)]
_KINDS = {
    "QuantType.No": [(dtype, dtype) for dtype in (BF16, "torch.float16")],
    "QuantType.per_Tensor": _EIGHT_BITS,
    "QuantType.per_Token": _EIGHT_BITS,
    BLOCKS: [(dtype, dtype) for dtype in FP8],
    MX: [(BF16, FP4), (FP8[0], FP4), (FP4, FP4), (FP8[0], FP8[0]), (BF16, INT4)],
}
_ACTIVATIONS = {
    "ActivationType.Silu": lambda gate, up: functional.silu(gate) * up,
    "ActivationType.Gelu": lambda gate, up: functional.gelu(gate) * up,
    "ActivationType.Swiglu": lambda gate, up: (
        gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid() * (up.clamp(-7, 7) + 1)
    ),
    "ActivationType.Situv2": lambda gate, up: (
        SITU_BETA * (gate / SITU_BETA).tanh() * gate.sigmoid() * SITU_LINEAR_BETA * (up / SITU_LINEAR_BETA).tanh()
    ),
}


def require_tunable(shape: Shape) -> None:
    leave_unless(shape["use_g1u1"], "AITER has no kernels to choose from for experts without a gate")
    leave_unless(shape["act_type"] in _ACTIVATIONS, f"only these activations are tuned: {', '.join(_ACTIVATIONS)}")
    dtypes = shape["q_dtype_a"], shape["q_dtype_w"]
    leave_unless(dtypes in _KINDS.get(shape["q_type"], ()), f"{shape['q_type']} is not tuned for {' by '.join(dtypes)}")
    step = _BLOCK if shape["q_type"] == BLOCKS or (shape["q_dtype_w"] == FP4 and dtypes[0] != FP4) else 64
    sizes = shape["model_dim"], shape["inter_dim"]
    leave_unless(not any(size % step for size in sizes), f"model_dim and inter_dim must be multiples of {step}")
    leave_unless(shape["topk"] <= shape["expert"], "topk is more than there are experts")


def interleaves(shape: Shape) -> bool:
    """Whether the rows of gate and up alternate. Only then does AITER give Silu's MX experts wider activations."""
    is_silu = shape["act_type"] not in ("ActivationType.Swiglu", "ActivationType.Situv2")
    is_mx = shape["q_type"] == MX and shape["q_dtype_w"] != INT4
    return is_mx and (shape["q_dtype_a"] in FP8 or (shape["q_dtype_a"] == BF16 and is_silu))


def _plain(shape: Shape, new: Inputs, n: int, k: int) -> tuple[Tensor, Tensor | None]:
    experts, kind, dtype, std = shape["expert"], shape["q_type"], shape["q_dtype_w"], k**-0.5
    if dtype == FP4:
        return mx.fp4(new, (experts, n, k), std)
    if dtype == INT4:
        scale = scales(new, (experts, k // mx.GROUP, n), std / 4.3).bfloat16()
        return new.integers((experts, n, k), torch.int8, -7, 8), scale
    if dtype == INT8:
        codes, std = new.integers((experts, n, k), torch.int8, -64, 65), std / 37
    else:
        codes = new.empty((experts, n, k), dtype_of(dtype))
        for own in codes if new.generator else ():  # One at a time, since they are drawn in fp32.
            own.copy_(new.normal((n, k), codes.dtype, std if kind == "QuantType.No" else 1))
    if kind == MX:
        return codes, mx.powers(new, codes.shape, std)
    size = {"QuantType.per_Tensor": (1,), "QuantType.per_Token": (n, 1), BLOCKS: (n // _BLOCK, k // _BLOCK)}.get(kind)
    return codes, scales(new, (experts, *size), std) if size else None


def _laid_out(shape: Shape, codes: Tensor, scale: Any, is_first: bool) -> tuple[Tensor, Tensor | None]:
    from aiter.ops import shuffle

    if shape["q_dtype_w"] == INT4:
        packed = shuffle.pack_int8_to_packed_int4(shuffle.shuffle_weight(codes, (16, 16)))
        return packed.view(*codes.shape[:2], -1), shuffle.shuffle_scale_for_int4(scale, group_size=mx.GROUP).flatten()
    if shape["q_type"] != MX:
        return shuffle.shuffle_weight(codes, (16, 16)), scale
    if shape["q_dtype_a"] == FP4:
        return shuffle.shuffle_weight(codes, (16, 16)), mx.shuffled(scale.flatten(0, 1))
    alternate = is_first and interleaves(shape)
    return (
        shuffle.shuffle_weight_a16w4(codes, 16, alternate),
        shuffle.shuffle_scale_a16w4(scale.flatten(0, 1), len(codes), alternate),
    )


def inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    require_tunable(shape)
    tokens, model, inter, dtype = shape["tokens"], shape["model_dim"], shape["inter_dim"], dtype_of(shape["dtype"])
    plain = _plain(shape, new, 2 * inter, model), _plain(shape, new, model, inter)
    laid = [_laid_out(shape, *pair, pair is plain[0]) for pair in plain] if new.generator else plain
    scores = new.normal((tokens, shape["expert"]), torch.float32)
    if new.edge_cases:  # A few experts get every token.
        scores[:, : shape["topk"]] += 10
    best, ids = scores.topk(shape["topk"])
    # Values that MXFP4 holds exactly, so that kernels which quantise them and kernels which do not have one answer.
    x = unpack_fp4(new.integers((tokens, model // 2), torch.uint8, 0, 256)) / 2
    names = [f"{prefix}{name}" for prefix in ("", "plain_") for name in ("w1", "w1_scale", "w2", "w2_scale")]
    return {
        "shape": Values(shape),
        "x": x.to(dtype),
        "weights": (best / 2).softmax(1),
        "ids": ids.int(),
        **dict(zip(names, (tensor for pair in (*laid, *plain) for tensor in pair), strict=True)),
        "out": new.output((tokens, model), dtype),
    }


def _values(shape: Shape, codes: Tensor, scale: Tensor | None, expert: int) -> Tensor:
    own = codes[expert]
    if scale is None:
        return own.float()
    if shape["q_dtype_w"] == INT4:
        return own.float() * scale[expert].T.repeat_interleave(mx.GROUP, 1)
    if shape["q_type"] == MX:
        return mx.values(own, scale[expert])
    if shape["q_type"] == BLOCKS:
        return own.float() * scale[expert].repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
    return own.float() * scale[expert]


def reference(
    shape: Shape, x: Tensor, weights: Tensor, ids: Tensor, plain_w1: Tensor, plain_w1_scale: Tensor | None,
    plain_w2: Tensor, plain_w2_scale: Tensor | None, **_: Any,
) -> dict[str, Tensor]:  # fmt: skip
    """With the activations not quantised: AITER's kernels for one row differ in whether they are."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        weight = weights[tokens, slots, None]
        first, last = (weight, 1) if shape["doweight_stage1"] else (1, weight)
        gate, up = (first * (x[tokens].float() @ _values(shape, plain_w1, plain_w1_scale, expert).T)).chunk(2, 1)
        hidden = _ACTIVATIONS[shape["act_type"]](gate, up)
        out[tokens] += last * (hidden @ _values(shape, plain_w2, plain_w2_scale, expert).T)
    return {"out": out}


def tolerance(shape: Shape) -> Tolerance:
    # Mostly the rounding of the activations between the stages. AITER's own tuner passes about 0.45.
    is_coarse = shape["q_dtype_a"] == FP4 or (shape["q_dtype_a"], shape["q_type"]) == (INT8, "QuantType.per_Tensor")
    rms = 0.25 if is_coarse else 0.08 if shape["q_dtype_a"] in (*FP8, INT8) else 0.02
    return Tolerance(worst=10 * rms, rms=rms)


def active_share(shape: Shape, ids: Tensor, **_: Any) -> float:
    return float(len(ids.unique()) / shape["expert"])
