"""What a measuring child reports of its machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kernelpick.core.hardware.target import Target
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Values


@dataclass(frozen=True)
class Machine:
    """`device_id` is the same for every process that shares the GPU, whatever index it has there."""

    target: Target
    toolchain: Values
    ops: Mapping[str, OpSpec]
    timing: str
    cache_policy: str
    lds_bytes: int = 0
    device_id: str = ""
    memory_bytes: int = 0

    @property
    def kind(self) -> tuple[Target, Values]:
        """Devices of one kind share their trials and winners, so any of them can take a family."""
        return self.target, self.toolchain
