"""The one dispatch decision: which candidate runs for a call."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kernelpick.core.family_choice import FamilyChoice
from kernelpick.core.values import spell
from kernelpick.kernels import hardware
from kernelpick.kernels.launch import Recording, current_device, triton
from kernelpick.resolver import Resolver

if TYPE_CHECKING:
    from kernelpick.kernels.op import Op

MAX_CACHED = 2**14
_IS_HIP = torch.version.hip is not None
_Tensor = torch.Tensor
# A profiler adds to this list, and hears only of launches that go through Triton's JIT.
_LAUNCH_HOOKS: list[Any] = getattr(triton.knobs.runtime.launch_enter_hook, "calls", []) if triton else []


class _Decision(NamedTuple):
    run: Callable[..., None]
    config: Any
    recording: Recording | None


class _Dispatcher:
    def __init__(self, resolver: Resolver | None) -> None:
        self.decisions: dict[tuple[Any, ...], _Decision] = {}
        self._resolver = resolver
        self._described: set[Op] = set()
        self._lock = threading.Lock()

    def resolver_for(self, op: Op) -> Resolver:
        with self._lock:
            if self._resolver is None:
                self._resolver = Resolver()
            if op not in self._described:
                self._resolver._describe(op.spec)
                self._described.add(op)
            return self._resolver

    def first_call(self, op: Op, device: int, arguments: tuple[Any, ...], shape: dict[str, Any]) -> _Decision:
        choice = self.resolver_for(op).resolve(op.name, **_asker(device), **shape)
        run, config = op.runs[choice.variant], choice.config
        if device >= 0 and choice.variant in op.replayable:
            tensors = [argument for argument in arguments if isinstance(argument, _Tensor)]
            return _Decision(run, config, Recording.of(lambda: run(config, *arguments), tensors))
        run(config, *arguments)
        return _Decision(run, config, None)


_dispatcher = _Dispatcher(None)


def _asker(device: int) -> dict[str, Any]:
    target = hardware.target_of(device)
    return {"target": target.name, "toolchain": spell(hardware.toolchain_for(target), ",")}


def resolve_family(op: Op, device: int, family: dict[str, Any]) -> FamilyChoice:
    return _dispatcher.resolver_for(op).resolve_family(op.name, **_asker(device), **family)


def use_resolver(resolver: Resolver | None) -> None:
    """Makes every op's function ask `resolver`. With None, the next call makes a default `Resolver()`."""
    global _dispatcher
    _dispatcher = _Dispatcher(resolver)


def dispatch(op: Op, *arguments: Any, **shape: Any) -> None:
    """Resolves `shape` for the first argument's device, and runs the choice on `arguments`.

    The shape must settle each tensor's sizes, and the other arguments must be hashable.
    """
    device = arguments[0].get_device()
    if device >= 0 and device != current_device():
        with torch.cuda.device(device):
            return dispatch(op, *arguments, **shape)
    # Everything else that Triton specialises a kernel on goes into the key.
    traits, pointers = [op, device, *shape, *shape.values()], []
    for argument in arguments:
        if isinstance(argument, _Tensor):
            pointer = argument.data_ptr()
            pointers.append(pointer)
            traits += argument.stride(), argument.dtype, pointer & 15
            if _IS_HIP:  # Buffer instructions are used on storage under 2 GiB.
                traits.append(argument.untyped_storage().size() >> 31)
        else:
            traits.append(argument)
    key, dispatcher = tuple(traits), _dispatcher
    decision = dispatcher.decisions.get(key)
    if decision is None:
        if len(dispatcher.decisions) >= MAX_CACHED:
            dispatcher.decisions.clear()
        dispatcher.decisions[key] = dispatcher.first_call(op, device, arguments, shape)
    elif decision.recording is None or _LAUNCH_HOOKS:
        decision.run(decision.config, *arguments)
    else:
        decision.recording.replay(device, pointers)
    return None
