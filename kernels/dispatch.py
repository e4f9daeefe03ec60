"""The one dispatch decision: which candidate runs for a call."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import torch

from kernelpick.core.choice import Choice
from kernelpick.core.values import spell
from kernelpick.kernels import hardware
from kernelpick.resolver import Resolver

if TYPE_CHECKING:
    from kernelpick.kernels.op import Op

MAX_CACHED = 2**15
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)


class _Dispatcher:
    def __init__(self, resolver: Resolver | None) -> None:
        self.choices: dict[tuple[Any, ...], Choice] = {}
        self._resolver = resolver
        self._described: set[Op] = set()
        self._lock = threading.Lock()

    def resolve(self, op: Op, device_index: int, shape: dict[str, Any]) -> Choice:
        with self._lock:
            if self._resolver is None:
                self._resolver = Resolver()
            if op not in self._described:
                self._resolver._describe(op.spec)
                self._described.add(op)
        target = hardware.target_of(device_index)
        toolchain = spell(hardware.toolchain_for(target), ",")
        return self._resolver.resolve(op.name, target=target.name, toolchain=toolchain, **shape)


_dispatcher = _Dispatcher(None)


def use_resolver(resolver: Resolver | None) -> None:
    """Makes every op's function ask `resolver`. With None, the next call makes a default `Resolver()`."""
    global _dispatcher
    _dispatcher = _Dispatcher(resolver)


def choose(op: Op, device_index: int, shape: dict[str, Any]) -> Choice:
    dispatcher = _dispatcher
    key = (op, device_index, *shape, *shape.values())
    choice = dispatcher.choices.get(key)
    if choice is None:
        if len(dispatcher.choices) >= MAX_CACHED:
            dispatcher.choices.clear()
        choice = dispatcher.choices[key] = dispatcher.resolve(op, device_index, shape)
    return choice
