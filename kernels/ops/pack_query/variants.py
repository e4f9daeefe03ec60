"""The ways of swapping tokens and KV heads. Each takes `q` and `packed` as integers, and writes one of them."""

from __future__ import annotations

import functools

from torch import Tensor
from torch.nn.functional import pad

from kernelpick.kernels.authoring.launch import cdiv
from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.ops.pack_query.device import swap_heads
from kernelpick.kernels.shared import pointwise
from kernelpick.kernels.shared.pointwise import Config
from kernelpick.kernels.shared.selection import power_of_two

ROW = "heads * head_dim"


def _stream(unpack: bool, config: Config, q: Tensor, packed: Tensor) -> None:
    (tokens, heads, head_dim), (kv_heads, _, words, packing, padded_d) = q.shape, packed.shape
    block_d = power_of_two(head_dim if unpack else padded_d)
    block_h = max(1, config["block"] // block_d)
    swap_heads(
        (cdiv(tokens * kv_heads * words * packing, block_h), 1, 1), q, packed, tokens, q.stride(0), q.stride(1),
        G=heads // kv_heads, D=head_dim, PADDED_G=words * packing, PADDED_D=padded_d, KV=kv_heads, UNPACK=unpack,
        BLOCK_H=block_h, BLOCK_D=block_d, **pointwise.launch_options(config),
    )  # fmt: skip


def _swap_4d(unpack: bool, config: Config, q: Tensor, packed: Tensor) -> None:
    """Swaps on the 4-D view, so that the only copy goes straight between the two tensors."""
    swapped = q.unflatten(1, (len(packed), -1)).transpose(0, 1)
    used = packed.flatten(2, 3)[:, :, : swapped.shape[2], : swapped.shape[3]]
    if unpack:
        swapped.copy_(used)
    else:
        if used.numel() < packed.numel():
            packed.zero_()
        used.copy_(swapped)


def _swap_5d(unpack: bool, config: Config, q: Tensor, packed: Tensor) -> None:
    """Pads and splits the heads into words first, and swaps that 5-D tensor."""
    grouped, (_, _, words, packing, padded_d) = q.unflatten(1, (len(packed), -1)), packed.shape
    group, head_dim = grouped.shape[2:]
    if unpack:
        grouped.copy_(packed.transpose(0, 1).flatten(2, 3)[:, :, :group, :head_dim])
    else:
        if grouped.numel() < packed.numel():
            grouped = pad(grouped, (0, padded_d - head_dim, 0, words * packing - group))
        packed.copy_(grouped.unflatten(2, (words, packing)).transpose(0, 1))


def variants(unpack: bool) -> list[Variant]:
    return [
        pointwise.streaming_variant(functools.partial(_stream, unpack), ROW, "head_dim <= 4096"),
        Variant("swap_4d", functools.partial(_swap_4d, unpack)),
        Variant("swap_5d", functools.partial(_swap_5d, unpack)),
    ]
