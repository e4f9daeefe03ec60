"""The checked inputs and the cold calls of the sizes in hand. Making them costs more than a trial does."""

from __future__ import annotations

import os
import random
from typing import NamedTuple

import torch

from kernelpick.core.values import Values
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.op import Op
from kernelpick.tuner.child.check import Case
from kernelpick.tuner.child.machine import too_large
from kernelpick.tuner.child.sizer import call_bytes
from kernelpick.tuner.child.timing import Positional, Timer

# Where an op's cold arguments grow with the size, each size has copies of its own.
_MAX_SIZES = {"cuda": 32, "cpu": 8}


class Prepared(NamedTuple):
    case: Case
    calls: list[Positional]


def memory_bytes(device: str) -> int:
    if device == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(torch.cuda.get_device_properties(0).total_memory)


class Stock:
    """Holds one family at a time, within a quarter of a GPU's memory. The size used longest ago goes first."""

    def __init__(self, device: str, timer: Timer) -> None:
        self._device, self._timer = device, timer
        self._limit_bytes = memory_bytes(device) // (4 if device == "cuda" else 32)
        self._seeds = random.Random()
        self._family: object = None
        self._held: dict[int, Prepared] = {}

    def get(self, op: Op, shape: Values) -> Prepared:
        if (family := (op.name, {**shape, "tokens": 0})) != self._family:
            self._family = family
            self._held.clear()
            self._timer.drop_copies()
        prepared = self._held.pop(shape["tokens"], None)
        if prepared is None:
            while self._is_full():
                del self._held[next(iter(self._held))]
            case = self.new_case(op, shape)
            # Always the same seed, so that a resumed run times the same work.
            arguments = op.inputs(shape, Inputs(self._device))
            calls = self._timer.cold_calls(arguments, op.cold, op.bytes_read(arguments))
            # Weights that are too large to copy are cold only for the first call after a sample's flush.
            is_cold_once = hasattr(op, "is_cold_once") and op.is_cold_once(arguments)
            prepared = Prepared(case, calls[:1] if is_cold_once else calls)
        self._held[shape["tokens"]] = prepared
        return prepared

    def _is_full(self) -> bool:
        nbytes = sum(prepared.case.nbytes for prepared in self._held.values())
        return len(self._held) >= _MAX_SIZES[self._device] or nbytes > self._limit_bytes

    def new_case(self, op: Op, shape: Values, edge_cases: bool = False) -> Case:
        # A GPU refuses too large an allocation at once. The host grants it, and swaps or kills later.
        if self._device == "cpu" and (cause := too_large(call_bytes(op, shape), memory_bytes("cpu"))):
            raise MemoryError(cause)
        return Case(op, shape, self._device, self._seeds.getrandbits(31), edge_cases)
