"""The memory floor: the fastest plain cold read of an op's weights, launch included."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from kernelpick.kernels.authoring.launch import cdiv
from kernelpick.kernels.shared.floor.device import read_words

_BLOCKS_AND_WARPS = ((1024, 4), (4096, 8))


def readers(
    device: str, tiles: Sequence[tuple[int, int]] = _BLOCKS_AND_WARPS
) -> list[Callable[[torch.Tensor], object]]:
    """Ways to read a flat int32 tensor and do nothing with it."""
    if device == "cpu":
        return [torch.max, lambda words: words.view(torch.float32).sum()]
    sink = torch.zeros(1, dtype=torch.int32, device=device)

    def read(block: int, warps: int, words: torch.Tensor) -> None:
        read_words((cdiv(words.numel(), block), 1, 1), words, sink, words.numel(), BLOCK=block, num_warps=warps)

    return [functools.partial(read, block, warps) for block, warps in tiles]


def words_like(nbytes: int, device: str) -> torch.Tensor:
    """Random words: memory moves zeros at another speed."""
    return torch.randint(0, 2**30, (16 * cdiv(nbytes, 64),), dtype=torch.int32, device=device)
