"""Queries into ragged paged attention's packed layout, and its outputs back."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from kernelpick.core.errors import InputError
from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.op import Default
from kernelpick.kernels.authoring.arguments import expect_size, expect_tensor
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.launch import cdiv
from kernelpick.kernels.authoring.op import Op, Shape
from kernelpick.kernels.authoring.tolerance import Tolerance
from kernelpick.kernels.ops.pack_query.variants import ROW, variants
from kernelpick.kernels.runtime.tracing import is_traced, opaque
from kernelpick.kernels.shared import pointwise

__all__ = ["pack_query", "unpack_query"]

# Only bits are moved, so all the dtypes of one width are one family.
_INTEGERS = {32: torch.int32, 16: torch.int16, 8: torch.int8}


def pack_query(q: Tensor, kv_heads: int) -> Tensor:
    """`q [tokens, heads, head_dim]` as `[kv_heads, tokens, words, packing, padded head_dim]`, padded with zeros.

    `packing` heads make 32 bits, and `head_dim` is padded to a multiple of 128. Any dtype of 32, 16 or 8 bits will
    do. The result is contiguous. With one KV head and no padding, it is a view of a contiguous `q`.

    >>> pack_query(torch.ones(5, 6, 80, dtype=torch.bfloat16), kv_heads=2).shape
    torch.Size([2, 5, 2, 2, 128])
    """
    if is_traced():
        size = _packed_size(_shape(*q.shape[:3], kv_heads, 8 * q.element_size()))  # type: ignore[call-arg]
        is_same = kv_heads == 1 and (size[2] * size[3], size[4]) == (q.shape[1], q.shape[2])
        return q.detach().contiguous().view(size) if is_same else _pack_node(q, size)
    bits = _bits_of("q", q, ("tokens", "heads", "head_dim"))
    expect_size("kv_heads", kv_heads)
    tokens, heads, head_dim = q.shape
    shape = _shape(tokens, heads, head_dim, kv_heads, bits)
    size = _packed_size(shape)
    if kv_heads == 1 and q.is_contiguous() and (size[2] * size[3], size[4]) == q.shape[1:]:
        return q.detach().view(size)
    packed = q.new_empty(size)
    if len(q):
        PACK.dispatch(pointwise.as_rows("q", q, kept=2).view(_INTEGERS[bits]), packed.view(_INTEGERS[bits]), **shape)
    return packed


def unpack_query(packed: Tensor, heads: int, head_dim: int) -> Tensor:
    """The inverse of `pack_query`, for attention's output: `[tokens, heads, head_dim]`, whatever the padding holds."""
    if is_traced():
        is_same = packed.shape[0] == 1 and (packed.shape[2] * packed.shape[3], packed.shape[4]) == (heads, head_dim)
        return packed.detach().contiguous()[0].flatten(1, 2) if is_same else _unpack_node(packed, heads, head_dim)
    bits = _bits_of("packed", packed, ("kv_heads", "tokens", "words", "packing", "padded head_dim"))
    expect_size("heads", heads)
    expect_size("head_dim", head_dim)
    shape = _shape(packed.shape[1], heads, head_dim, len(packed), bits)
    expect_tensor("packed", packed, _packed_size(shape), (packed.dtype,))
    packed = packed.contiguous()
    if len(packed) == 1 and (packed.shape[2] * packed.shape[3], packed.shape[4]) == (heads, head_dim):
        return packed.detach()[0].flatten(1, 2)
    q = packed.new_empty((shape["tokens"], heads, head_dim))
    if len(q):
        UNPACK.dispatch(q.view(_INTEGERS[bits]), packed.view(_INTEGERS[bits]), **shape)
    return q


# A node may not give a view, so the calls that copy nothing stay in the graph.
_pack_node = opaque(
    "pack_query(Tensor q, SymInt[] size) -> Tensor",
    lambda q, size: pack_query(q, size[0]),
    lambda q, size: q.new_empty(size),
)
_unpack_node = opaque(
    "unpack_query(Tensor packed, SymInt heads, SymInt head_dim) -> Tensor",
    unpack_query,
    lambda packed, heads, head_dim: packed.new_empty((packed.shape[1], heads, head_dim)),
)


def _bits_of(name: str, tensor: Any, sizes: tuple[str, ...]) -> int:
    expect_tensor(name, tensor, sizes, (getattr(tensor, "dtype", torch.int8),))
    if (bits := 8 * tensor.element_size()) not in _INTEGERS:
        raise InputError(f"{name} must have a dtype of 32, 16 or 8 bits, got {tensor.dtype}; convert it with .to()")
    return int(bits)


def _shape(tokens: int, heads: int, head_dim: int, kv_heads: int, bits: int) -> dict[str, int]:
    if not (heads and head_dim and kv_heads) or heads % kv_heads:
        raise InputError(
            f"kv_heads must divide the heads, and none may be empty; got {kv_heads}, and {heads} of {head_dim}"
        )
    return {"tokens": tokens, "heads": heads, "head_dim": head_dim, "kv_heads": kv_heads, "bits": bits}


def _packed_size(shape: Shape) -> tuple[int, ...]:
    packing, group = 32 // shape["bits"], shape["heads"] // shape["kv_heads"]
    return shape["kv_heads"], shape["tokens"], cdiv(group, packing), packing, 128 * cdiv(shape["head_dim"], 128)


def _inputs(written: str, shape: Shape, new: Inputs) -> dict[str, Any]:
    sizes = {"q": (shape["tokens"], shape["heads"], shape["head_dim"]), "packed": _packed_size(shape)}
    dtype, half = _INTEGERS[shape["bits"]], 2 ** (shape["bits"] - 1)
    return {
        name: new.output(size, dtype) if name == written else new.integers(size, dtype, -half, half)
        for name, size in sizes.items()
    }


def _reference(written: str, q: Tensor, packed: Tensor) -> dict[str, Tensor]:
    h, group, packing = torch.arange(q.shape[1], device=q.device), q.shape[1] // len(packed), packed.shape[3]
    places = (h // group, slice(None), h % group // packing, h % group % packing, slice(q.shape[2]))
    if written == "q":
        return {"q": packed[places].transpose(0, 1)}
    wanted = torch.zeros_like(packed)
    wanted[places] = q.transpose(0, 1)
    return {"packed": wanted}


def _op(name: str, written: str, summary: str) -> Op:
    return Op(
        name=name,
        summary=summary,
        fields=[Field("heads"), Field("kv_heads"), Field("head_dim"), Field("bits", default=16)],
        requires="heads % kv_heads == 0 and bits in (32, 16, 8)",
        variants=variants(unpack=written == "q"),
        defaults=[*pointwise.streaming_defaults(ROW), Default("swap_4d", {})],
        inputs=functools.partial(_inputs, written),
        reference=functools.partial(_reference, written),
        tolerance=lambda shape: Tolerance(0, 0),
        cold=["q", "packed"],
        examples=[
            {"tokens": 100, "heads": 32, "kv_heads": 8, "head_dim": 128},
            {"tokens": 7, "heads": 6, "kv_heads": 2, "head_dim": 80, "bits": 8},
            {"tokens": 3, "heads": 5, "kv_heads": 5, "head_dim": 300, "bits": 32},
        ],
    )


PACK = _op("pack_query", "packed", "Swaps q [tokens, heads, head_dim] into ragged paged attention's padded layout.")
UNPACK = _op("unpack_query", "q", "Swaps ragged paged attention's packed output back to [tokens, heads, head_dim].")
