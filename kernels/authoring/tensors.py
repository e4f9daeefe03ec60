"""Tensors that PyTorch's own copying and arithmetic refuse or alter: expanded ones, booleans and FP4."""

from __future__ import annotations

import torch
from torch import Tensor

FP4 = torch.float4_e2m1fn_x2
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    """A view as integers, which are copied and compared exactly."""
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def stored(tensor: Tensor) -> Tensor:
    """A view that has each element of an expanded tensor once."""
    if all(tensor.stride()):
        return tensor
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def poison(tensor: Tensor, otherwise: bool = False) -> Tensor:
    """Fills it with what no result should be. Where every value could be one, `otherwise` picks another."""
    if tensor.dtype in (torch.bool, FP4):
        bits(tensor).fill_(0 if otherwise else 0xF7)
        return tensor
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.fill_(torch.nan if is_inexact else torch.iinfo(tensor.dtype).max - 42)


def pack_fp4(values: Tensor) -> Tensor:
    """The nearest E2M1 values, two to a byte along the last size, the even element in the low nibble."""
    magnitudes = values.new_tensor(_FP4_MAGNITUDES)
    codes = torch.bucketize(values.abs(), (magnitudes[1:] + magnitudes[:-1]) / 2) + 8 * (values < 0)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8).view(FP4)


def unpack_fp4(packed: Tensor) -> Tensor:
    codes = torch.stack([bits(packed) & 15, bits(packed) >> 4], dim=-1).flatten(-2).int()
    magnitudes = torch.tensor(_FP4_MAGNITUDES, device=packed.device)
    return torch.cat([magnitudes, -magnitudes])[codes]
