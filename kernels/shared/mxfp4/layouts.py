"""The layouts of MXFP4 weights, converted with PyTorch on any device.

Every shuffled layout stores rows in strips of 16, and within a strip `kpack` bytes of each row in turn. So a tile
is a few long runs of memory. Rows are padded to a multiple of 32, with zero codes. Columns are padded to one of 128 in
AITER's layouts and to one of 64 in ours, where gpt-oss's 2880 thus costs no memory.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernelpick.kernels.authoring.launch import cdiv

GROUP = 32
_ONE = 127  # The scale byte that means 1.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Packing(NamedTuple):
    """`kpack` is 0 where rows are not shuffled. `gate_up` alternates strips from the two halves of the rows."""

    kpack: int
    gate_up: bool = False
    planes: bool = False


LAYOUTS = {
    "plain": Packing(0),
    "aiter": Packing(16),
    "aiter_gate_up": Packing(16, gate_up=True),
    **{f"planes{kpack}": Packing(kpack, planes=True) for kpack in (32, 64)},
}


class Form(NamedTuple):
    """What a kernel must know of `[experts, n, k]` weights besides their bytes.

    Attributes:
        interleaved: Gate and up rows alternate, as in gpt-oss's checkpoint. Otherwise all the gate rows come first.
        wide: Some scale is beyond `is_wide`'s bounds, which costs the `planes` layouts a second multiplication.
    """

    layout: str
    n: int
    k: int
    interleaved: bool = False
    wide: bool = False

    @property
    def padded(self) -> tuple[int, int]:
        if self.layout == "plain":
            return self.n, self.k
        multiple = 64 if LAYOUTS[self.layout].planes else 128
        return 32 * cdiv(self.n, 32), multiple * cdiv(self.k, multiple)

    def stored_sizes(self, experts: int) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """The sizes of the codes and of the scales."""
        n, k = self.padded
        multiple = 8 if self.layout.startswith("aiter") else 4 if LAYOUTS[self.layout].planes else 1
        return (experts, n, k // 2), (experts, n, multiple * cdiv(k, multiple * GROUP))


def store(w: Tensor, scale: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    """Plain codes `[experts, n, k / 2]` and scales `[experts, n, k / 32]`, in the form's layout."""
    layout = LAYOUTS[form.layout]
    if not layout.kpack:
        return w.contiguous(), scale.contiguous()
    w_size, scale_size = form.stored_sizes(len(w))
    w = pad(w, (0, w_size[2] - w.shape[2], 0, w_size[1] - form.n))
    scale = pad(scale, (0, scale_size[2] - scale.shape[2], 0, scale_size[1] - form.n), value=_ONE)
    if layout.gate_up:
        w, scale = (_swapped(t, 2, form.n // 32, 16 * t.shape[2]) for t in (w, scale))
    if layout.planes:
        whole, half = w.tensor_split([w.shape[2] // 64 * 64], dim=2)
        parts = [_into_strips(_to_planes(whole, GROUP), layout.kpack)] if whole.numel() else []
        if half.numel():
            parts.append(_to_planes(half, GROUP // 2))
            scale = torch.cat([scale[..., :-4], scale[..., -4:-2].repeat_interleave(2, dim=2)], dim=2)
        strips = torch.cat([part.view(len(w), w_size[1] // 16, -1) for part in parts], dim=2)
        return strips.view(w_size), _into_strips(scale, 4)
    # AITER's scales: a 32-bit word holds two groups, four apart, of the same lane in two strips.
    lanes = scale.reshape(-1, 2, 16, scale_size[2] // 8, 2, 4).permute(0, 3, 5, 2, 4, 1)
    return _into_strips(w, layout.kpack), lanes.reshape(scale_size)


def load(codes: Tensor, scales: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    """The inverse of `store`."""
    layout = LAYOUTS[form.layout]
    if not layout.kpack:
        return codes, scales
    if layout.planes:
        experts, n, width = codes.shape
        strips, scale = codes.view(experts, n // 16, 16 * width), _out_of_strips(scales, 4)
        whole, half = (
            part.reshape(experts, n, part.shape[2] // 16) for part in strips.tensor_split([width // 64 * 1024], dim=2)
        )
        parts = [_from_planes(_out_of_strips(whole, layout.kpack), GROUP)] if width >= 64 else []
        if width % 64:
            parts.append(_from_planes(half, GROUP // 2))
            scale = torch.cat([scale[..., :-4], scale[..., -4::2]], dim=2)
        w = torch.cat(parts, dim=2)
    else:
        w = _out_of_strips(codes, layout.kpack)
        scale = scales.reshape(-1, scales.shape[2] // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2).reshape(scales.shape)
    if layout.gate_up:
        w, scale = (_swapped(t, form.n // 32, 2, 16 * t.shape[2]) for t in (w, scale))
    return w[:, : form.n, : form.k // 2], scale[:, : form.n, : form.k // GROUP]


def as_stored(scales: Tensor, form: Form) -> Tensor:
    """Makes any bytes valid stored scales, in place: those that the layout holds twice are made equal."""
    if LAYOUTS[form.layout].planes and form.padded[1] % 128:
        last = scales.view(-1, scales.shape[2] // 4, 16, 2, 2)[:, -1]
        last[..., 1] = last[..., 0]
    return scales


def is_wide(w: Tensor, scale: Tensor) -> bool:
    """Whether some plain weight times 2^-16 could not be had exactly, in bf16, from one multiplication."""
    tiny = w.unflatten(-1, (-1, GROUP // 2))[scale < 11]
    return int(scale.max()) > 144 or bool((tiny & 0x77).any())


def dequantize(w: Tensor, scale: Tensor) -> Tensor:
    """Plain codes and scales as fp32 `[..., k]`."""
    pairs, powers = _tables(w.device)
    values = pairs.index_select(0, w.int().flatten()).view(torch.float32).view(*scale.shape, GROUP)
    return values.mul_(powers[scale.int()].unsqueeze(-1)).flatten(-2)


@functools.cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Each byte as two fp32 weights in one 64-bit word, the low nibble's first; and each byte as a scale."""
    values = [*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)]
    pairs = torch.tensor([values[code] for byte in range(256) for code in (byte & 15, byte >> 4)], dtype=torch.float32)
    powers = torch.tensor([2.0 ** (byte - _ONE) for byte in range(255)] + [torch.nan], dtype=torch.float32)
    return pairs.view(torch.int64).to(device), powers.to(device)


def _swapped(tensor: Tensor, outer: int, inner: int, run: int) -> Tensor:
    """Each `[outer, inner]` grid of runs of bytes, transposed."""
    return tensor.reshape(-1, outer, inner, run).transpose(1, 2).reshape(tensor.shape).contiguous()


def _into_strips(tensor: Tensor, kpack: int) -> Tensor:
    return _swapped(tensor, 16, tensor.shape[2] // kpack, kpack)


def _out_of_strips(tensor: Tensor, kpack: int) -> Tensor:
    return _swapped(tensor, tensor.shape[2] // kpack, 16, kpack)


# A code whose sign is at bit 15 of a bf16, and its other bits at 8 to 6, reads as its value times 2^-126. So a 16-bit
# word holds one code from each of four groups. Shifts of 0, 3 and 6 bring three of them to those bits, and the
# fourth has the bits that are left: 14 for its sign, and 13, 11 and 10.
# Where a row ends with only 64 weights, its last four planes are half a group each, and its two scales
# are stored twice. Picking them apart in the kernel would make Triton send the weights through shared memory.


def _to_planes(w: Tensor, width: int) -> Tensor:
    codes = torch.stack([w & 15, w >> 4], dim=-1).view(-1, 4, width).short()
    last = codes[:, 3]
    words = (last & 8) << 11 | (last & 4) << 11 | (last & 3) << 10
    for plane in range(3):
        words |= (codes[:, plane] & 8) << (12 - 3 * plane) | (codes[:, plane] & 7) << (6 - 3 * plane)
    return words.view(torch.uint8).view(w.shape)


def _from_planes(stored: Tensor, width: int) -> Tensor:
    # Two neighbouring words at a time, whose codes are the two nibbles of one byte.
    words = stored.contiguous().view(-1, 2 * width).view(torch.int32)
    planes = [words >> (12 - 3 * plane) & 0x80008 | words >> (6 - 3 * plane) & 0x70007 for plane in range(3)]
    planes.append(words >> 11 & 0xC000C | words >> 10 & 0x30003)
    return torch.stack([(both | both >> 12).to(torch.uint8) for both in planes], dim=1).view(stored.shape)
