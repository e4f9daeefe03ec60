"""How much memory a shape needs, worked out without allocating any."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernelpick.core.values import Values
from kernelpick.kernels.inputs import Inputs
from kernelpick.kernels.registry import find_ops
from kernelpick.tuner.worker.check import bytes_of


class Sizer:
    def __init__(self, note: Callable[[Any], None], modules: Sequence[str]) -> None:
        self._ops = find_ops(modules)

    def nbytes(self, op: str, shape: Values) -> int | None:
        """Of one call's tensors. None if the op cannot tell."""
        try:
            return bytes_of(self._ops[op].inputs(shape, Inputs("meta")).values())
        except Exception:  # noqa: BLE001 - the op's own code, on sizes that anyone may have reported.
            return None
