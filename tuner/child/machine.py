"""What a measuring child reports of its machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kernelpick.core.hardware.target import Target
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Values

_CHECK_COPIES = 4  # At the least: two cases, a candidate's copy, and the reference's wider one.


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
    interpreted: bool = False

    @property
    def kind(self) -> tuple[Target, Values]:
        """Devices of one kind share their trials and winners, so any of them can take a family."""
        return self.target, self.toolchain


def too_large(call_bytes: int | None, memory_bytes: int) -> str | None:
    """Why a call with tensors of so many bytes cannot be checked in this much memory; None if it may be."""
    if not call_bytes or call_bytes * _CHECK_COPIES <= memory_bytes:
        return None
    needed = f"checking {call_bytes / 2**30:.3g} GiB of tensors needs more than this machine's {memory_bytes >> 30} GiB"
    return f"too large to allocate: {needed}"
