"""A linear layer with FP8 weights and activations, scaled by blocks of 128, or by token and channel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelpick.core.errors import InputError
from kernelpick.core.spec.fields import Field
from kernelpick.kernels.authoring.arguments import dense, expect_tensor
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.launch import cdiv, empty
from kernelpick.kernels.authoring.op import Op, Shape
from kernelpick.kernels.authoring.tolerance import Tolerance
from kernelpick.kernels.ops.fp8_gemm.variants import DEFAULTS, VARIANTS, Fp8Operands
from kernelpick.kernels.runtime.tracing import is_traced, opaque
from kernelpick.kernels.shared import fp8
from kernelpick.kernels.shared.matmul import unit_stride

__all__ = ["fp8_gemm"]

_ALLOWED = tuple(fp8.NAMES)


def fp8_gemm(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    pow2_scales: bool = False,
    shuffled: bool | None = None,
) -> Tensor:
    """`x @ weight.T + bias` in bf16, with `x` quantised as vLLM and SGLang do it, and summed in fp32.

    Each 128 columns of a token, or with per-channel scales the whole token, are scaled so that their largest
    magnitude is 448, or 224 for e4m3fnuz.

    >>> weight = torch.ones(8, 256).to(torch.float8_e4m3fn)
    >>> fp8_gemm(torch.ones(3, 256, dtype=torch.bfloat16), weight, torch.ones(1, 2))[0, 0].item()
    256.0

    Args:
        x: bf16 `[..., k]`; with `x_scale`, `[tokens, k]` in the weight's dtype. Rows may be strided.
        weight: `float8_e4m3fn` or `float8_e4m3fnuz` `[n, k]`, with `k` a multiple of 16. Rows may be strided.
        weight_scale: fp32 multipliers: `[ceil(n / 128), k / 128]` for blocks, or `[n, 1]` for channels.
        bias: bf16 `[n]`.
        x_scale: For an `x` that is quantised already: fp32 `[tokens, k / 128]` or `[tokens, 1]`, with any strides.
        pow2_scales: Rounds the scales of `x` up to powers of two, as vLLM does for DeepGEMM.
        shuffled: Whether the weight is from AITER's `shuffle_weight(weight, (16, 16))`. By default, whether it has
            AITER's mark, which a copy or a `Parameter` loses.
    """
    shuffled = bool(getattr(weight, "is_shuffled", False) if shuffled is None else shuffled)
    if is_traced():
        return _node(x, weight, weight_scale, bias, x_scale, pow2_scales, shuffled)  # type: ignore[no-any-return]
    if isinstance(x, Tensor) and x.dim() not in (0, 2) and x_scale is None:
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
        return fp8_gemm(rows, weight, weight_scale, bias, None, pow2_scales, shuffled).view(*x.shape[:-1], len(weight))
    expect_tensor("weight", weight, ("n", "k"), _ALLOWED)
    (n, k), device = weight.shape, weight.device
    if x_scale is None and getattr(x, "dtype", None) in _ALLOWED:
        raise InputError(f"x is {x.dtype} already; give its scales as x_scale")
    expect_tensor("x", x, ("tokens", k), (torch.bfloat16 if x_scale is None else weight.dtype,))
    if x.device != device:
        raise InputError(f"weight is on {device} and x on {x.device}; put them on one device")
    tokens, by_block = len(x), _is_by_block(weight_scale, n, k, device)
    if x_scale is not None:
        expect_tensor("x_scale", x_scale, (tokens, weight_scale.shape[1]), (torch.float32,), device)
    if bias is not None:
        expect_tensor("bias", bias, (n,), (torch.bfloat16,), device)
    if shuffled and (n % 16 or k % 32 or not weight.is_contiguous()):
        raise InputError(
            f"a shuffled weight is contiguous, with n a multiple of 16 and k of 32; got shape {[n, k]} and strides "
            f"{list(weight.stride())}. Pass the plain weight"
        )
    out = empty(x, tokens, n, torch.bfloat16)
    rule = "given" if x_scale is not None else "pow2" if pow2_scales else "exact"
    if tokens:
        OP.dispatch(
            unit_stride(x), x_scale, unit_stride(weight), weight_scale.contiguous(), dense(bias),
            fp8.Scaling(by_block, rule), shuffled, out,
            tokens=tokens, n=n, k=k, dtype=fp8.NAMES[weight.dtype], scaling="block" if by_block else "channel",
            x_scale=rule, bias=bias is not None, layout="aiter" if shuffled else "plain",
        )  # fmt: skip
    return out


def _is_by_block(weight_scale: Tensor, n: int, k: int, device: torch.device) -> bool:
    expect_tensor("weight_scale", weight_scale, ("rows", "columns"), (torch.float32,), device)
    if k % 16:
        raise InputError(f"k must be a multiple of 16, got {k}; pad x and weight with zeros")
    blocks = None if k % fp8.GROUP else (cdiv(n, fp8.GROUP), k // fp8.GROUP)
    if weight_scale.shape not in (blocks, (n, 1)):
        other = f"or {list(blocks)} for blocks" if blocks else f"since blocks need k to be a multiple of 128, not {k}"
        raise InputError(f"weight_scale must have shape [{n}, 1] for channels, {other}; got {list(weight_scale.shape)}")
    return weight_scale.shape == blocks


_node = opaque(
    "fp8_gemm(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, Tensor? x_scale, bool pow2_scales,"
    " bool shuffled) -> Tensor",
    fp8_gemm,
    lambda x, weight, *_: x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=torch.bfloat16),
)


def _inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    """Any bytes are as good in one layout as in the other, so the weights are drawn as they are stored."""
    tokens, n, k, dtype = shape["tokens"], shape["n"], shape["k"], fp8.DTYPES[shape["dtype"]]
    scaling = fp8.Scaling(shape["scaling"] == "block", shape["x_scale"])
    drawn = fp8.draw_activations(new, tokens, k, dtype, scaling)
    x, x_scale = fp8.quantize(drawn, dtype, scaling) if scaling.rule == "given" else (drawn, None)
    blocks = (cdiv(n, fp8.GROUP), k // fp8.GROUP) if scaling.by_block else (n, 1)
    return {
        "x": x,
        "x_scale": x_scale,
        "weight": new.normal((n, k), dtype, std=64),
        "weight_scale": fp8.draw_scales(new, blocks, k**-0.5 / 80),
        "bias": new.normal((n,), torch.bfloat16) if shape["bias"] else None,
        "scaling": scaling,
        "shuffled": shape["layout"] == "aiter",
        "out": new.output((tokens, n), torch.bfloat16),
    }


def _reference(**arguments: Any) -> dict[str, Tensor]:
    return {"out": Fp8Operands(**arguments).product(torch.float64)}


def _tolerance(shape: Shape) -> Tolerance:
    # The reference rounds x as the kernels do. That leaves bf16's rounding, and the short sums of FP8 matrix units.
    return Tolerance(worst=2**-5, rms=2**-7, scale=0.5)


OP = Op(
    name="fp8_gemm",
    summary="A linear layer with FP8 weights, whose bf16 input is quantised by blocks of 128 or by token.",
    fields=[
        Field("n"),
        Field("k"),
        Field("dtype", default="e4m3fn", choices=list(fp8.DTYPES)),
        Field("scaling", default="block", choices=["block", "channel"]),
        Field("x_scale", default="exact", choices=[*fp8.RULES, "given"]),
        Field("bias", default=False),
        Field(
            "layout",
            default="plain",
            choices=["plain", "aiter"],
            per_family=[("plain", "True"), ("aiter", "backend == 'hip'")],
        ),
    ],
    requires=(
        "k % 16 == 0 and (scaling != 'block' or k % 128 == 0) and (layout == 'plain' or (n % 16 == 0 and k % 32 == 0))"
    ),
    variants=VARIANTS,
    defaults=DEFAULTS,
    inputs=_inputs,
    reference=_reference,
    tolerance=_tolerance,
    cold=["weight", "weight_scale"],
    examples=[
        {"tokens": 1, "n": 2112, "k": 1792, "x_scale": "pow2"},
        {"tokens": 7, "n": 8200, "k": 400, "scaling": "channel", "bias": True},
        {"tokens": 100, "n": 400, "k": 1024, "x_scale": "given", "layout": "aiter"},
        {"tokens": 600, "n": 1000, "k": 640, "bias": True},
        {"tokens": 16, "n": 256, "k": 1024, "dtype": "e4m3fnuz"},
    ],
)
