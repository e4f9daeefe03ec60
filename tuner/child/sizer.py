"""How much memory a shape needs, worked out without allocating any."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernelpick.core.values import Values
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.op import Op
from kernelpick.kernels.registry import find_ops
from kernelpick.tuner.child.check import bytes_of
from kernelpick.tuner.child.jobs import BytesJob


def call_bytes(op: Op, shape: Values) -> int | None:
    """Of one call's tensors. None if the op cannot tell."""
    try:
        return bytes_of(op.inputs(shape, Inputs("meta")).values())
    except Exception:  # noqa: BLE001 - the op's own code, which need not support this, on sizes from anyone.
        return None


class Sizer:
    def __init__(self, note: Callable[[Any], None], modules: Sequence[str]) -> None:
        self._ops = find_ops(modules)

    def run(self, job: BytesJob) -> int | None:
        return call_bytes(self._ops[job.op], job.shape) if job.op in self._ops else None
