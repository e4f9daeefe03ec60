"""The one comparison of an output with its reference, used by the tuner and the tests."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from kernelpick.kernels.authoring.tensors import FP4, bits, unpack_fp4


@dataclass(frozen=True)
class Deviation:
    """`problem` is None for a pass. The errors are infinite when an element is not finite."""

    worst: float
    rms: float
    problem: str | None


@dataclass(frozen=True)
class Tolerance:
    """Bounds on error, scaled to the reference. Zero for both asks for equal values, as integers always must be.

    Attributes:
        worst: Bounds each element's error, over the larger of its own magnitude and the reference's scale.
        rms: Bounds the RMS error, over the reference's scale.
        scale: The least scale, which is otherwise the reference's RMS. It keeps an output of a few
            elements that cancel to almost nothing from failing on ordinary rounding.
        representable_in: A dtype that must hold every output value exactly, where rounding is part of the contract.
    """

    worst: float
    rms: float
    scale: float = 0.0
    representable_in: torch.dtype | None = None

    def suited_to(self, dtype: torch.dtype) -> Tolerance:
        """What holds for an output of this dtype."""
        return self

    def compare(self, output: torch.Tensor, reference: torch.Tensor) -> Deviation:
        """The reference of an FP4 output is packed as that is, or has two values for each of its bytes."""
        if output.dtype == FP4:
            is_packed = reference.dtype in (FP4, torch.uint8)
            output, reference = unpack_fp4(output), unpack_fp4(reference) if is_packed else reference
        elif output.dtype == torch.bool:  # Its poison is a byte that is neither false nor true.
            output, reference = bits(output), bits(reference) if reference.dtype == torch.bool else reference
        if output.shape != reference.shape:
            return Deviation(math.inf, math.inf, f"has shape {list(output.shape)}, not {list(reference.shape)}")
        if not output.numel():
            return Deviation(0.0, 0.0, None)
        if not output.is_floating_point():
            if wrong := int((output != reference).sum()):
                return Deviation(math.inf, math.inf, f"has {wrong} of {output.numel()} elements wrong")
            return Deviation(0.0, 0.0, None)
        return self._compare_finite(output, reference) or self._compare_any(output, reference)

    def _compare_finite(self, output: torch.Tensor, reference: torch.Tensor) -> Deviation | None:
        """In few passes, at the reference's own precision. None where a value or its square is out of range."""
        if not reference.is_floating_point() or 1 in (output.element_size(), reference.element_size()):
            return None
        wanted = reference.to(torch.promote_types(reference.dtype, torch.float32))
        error, root = (wanted - output).abs_(), math.sqrt(output.numel())
        scale = (torch.linalg.vector_norm(wanted) / root).clamp(min=self.scale)
        relative = error / wanted.abs().clamp_(min=scale)
        worst, rms, size = torch.stack([relative.max(), torch.linalg.vector_norm(error) / root / scale, scale]).tolist()
        if not (math.isfinite(worst + rms) and 1e-9 < size < 1e9):
            return None
        return Deviation(worst, rms, self._problem(worst, rms, relative, output))

    def _compare_any(self, output: torch.Tensor, reference: torch.Tensor) -> Deviation:
        got, wanted = output.double(), reference.double()
        finite = wanted.isfinite()
        # Where the reference itself is not finite, the output must be the same value.
        settled = ~finite & ((got == wanted) | (got.isnan() & wanted.isnan()))
        error, wanted = (got - wanted).abs().masked_fill(settled, 0), wanted.masked_fill(~finite, 0)
        scale = wanted.square().mean().sqrt().clamp(min=max(self.scale, 1e-300))
        relative = error / wanted.abs().clamp(min=scale)
        worst, rms = torch.stack([relative.max(), error.square().mean().sqrt() / scale]).tolist()
        if not math.isfinite(worst) and (broken := int((~error.isfinite()).sum())):
            problem = f"has {broken} of {output.numel()} elements that are not finite, or were never written"
            return Deviation(math.inf, math.inf, problem)
        return Deviation(worst, rms, self._problem(worst, rms, relative, output))

    def _problem(self, worst: float, rms: float, relative: torch.Tensor, output: torch.Tensor) -> str | None:
        if worst > self.worst:
            where = [int(i) for i in (relative == relative.max()).nonzero()[0]]
            return f"is off by {worst:.2g} at {where}; the tolerance is {self.worst:.2g}"
        if rms > self.rms:
            return f"has an RMS error of {rms:.2g}; the tolerance is {self.rms:.2g}"
        grid = self.representable_in
        if grid in (None, output.dtype):
            return None
        values = output.double().nan_to_num(0, 0, 0)
        return None if torch.equal(values.to(grid).double(), values) else f"is not rounded to {grid}"
