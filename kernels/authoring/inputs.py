"""Making an op's tensors, with values for a check or a timing, and without any for a compilation."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kernelpick.kernels.authoring.tensors import FP4, pack_fp4, poison


class Inputs:
    """A seeded source of tensors on one device. On the `meta` device they have shapes and no values.

    With `edge_cases`, an op whose work depends on its values should give awkward ones: empty groups, padding ids.
    Those inputs are checked and never timed, and must have the same sizes as the others.
    """

    def __init__(self, device: str, seed: int = 0, edge_cases: bool = False) -> None:
        self.edge_cases = edge_cases
        self.device = torch.device(device)
        self.generator = None if self.device.type == "meta" else torch.Generator(self.device).manual_seed(seed)

    def normal(self, size: Sequence[int], dtype: torch.dtype, std: float = 1.0) -> torch.Tensor:
        if self.generator is None:
            return self.empty(size, dtype)
        if dtype == FP4:
            return pack_fp4(self.normal((*size[:-1], 2 * size[-1]), torch.float32, std))
        # Drawn in fp32, which CPUs do several times faster than bf16.
        values = self.empty(size, torch.float32).normal_(std=std, generator=self.generator)
        if dtype.is_floating_point and dtype.itemsize == 1:  # FP8 overflows to NaN.
            values.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return values.to(dtype)

    def integers(self, size: Sequence[int], dtype: torch.dtype, low: int, high: int) -> torch.Tensor:
        """Evenly from `low` up to, but not including, `high`."""
        tensor = self.empty(size, dtype)
        return tensor if self.generator is None else tensor.random_(low, high, generator=self.generator)

    def output(self, size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A poisoned tensor, so that an element that a candidate leaves unwritten fails the check."""
        tensor = self.empty(size, dtype)
        return tensor if self.generator is None else poison(tensor, self.edge_cases)

    def empty(self, size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(tuple(size), dtype=dtype, device=self.device)
