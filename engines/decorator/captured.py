"""A call's arguments apart from their memory, so that it can be repeated on copies, and what it writes there."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelpick.core.errors import KernelpickError, show
from kernelpick.engines.decorator.definition import Args, Kwargs
from kernelpick.kernels.authoring.tensors import bits


@dataclass(frozen=True)
class TensorView:
    """A tensor's place in one of a launch's buffers. Without a `layout` it is the whole buffer."""

    buffer: str
    layout: tuple[torch.dtype, Sequence[int], Sequence[int], int] | None

    def of(self, buffers: Mapping[str, Any]) -> torch.Tensor:
        tensor: torch.Tensor = buffers[self.buffer]
        return tensor if self.layout is None else tensor.view(self.layout[0]).as_strided(*self.layout[1:])


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Reaches into tuples, and into tensor descriptors and reinterpreted tensors, which hold theirs as `base`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        items = [_mapped(item, kind, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(getattr(value, "base", None), kind):
        value = copy.copy(value)
        value.base = change(value.base)
    return value


@dataclass(frozen=True)
class CapturedLaunch:
    """A launch with a `TensorView` for each tensor, so that arguments that share memory still do in a copy."""

    positional: Sequence[str]
    values: Kwargs

    @classmethod
    def of(
        cls, names: Sequence[str], args: Args, kwargs: Kwargs, label: Callable[[str, torch.Tensor], str]
    ) -> tuple[CapturedLaunch, dict[str, torch.Tensor]]:
        """The launch and its buffers, one for each storage. `label` names one after the first argument in it."""
        values = dict(zip(names, args, strict=False)) | kwargs
        sharing: dict[int, list[tuple[str, torch.Tensor]]] = {}
        for name in (name for name in names if name in values):
            held: list[torch.Tensor] = []
            _mapped(values[name], torch.Tensor, held.append)
            for place, tensor in enumerate(held):
                entry = (f"{name}[{place}]" if place else name, tensor)
                sharing.setdefault(tensor.untyped_storage()._cdata, []).append(entry)
        buffers, views = {}, {}
        for (name, first), *others in sharing.values():
            tensors, name = [first, *(tensor for _, tensor in others)], label(name, first)
            nbytes = first.untyped_storage().nbytes()
            is_whole = first.is_contiguous() and first.nbytes == nbytes and all(t is first for t in tensors)
            buffer = first.detach()
            buffers[name] = buffer if is_whole else buffer.as_strided((nbytes // first.element_size(),), (1,), 0)
            for t in tensors:
                views[id(t)] = TensorView(
                    name, None if is_whole else (t.dtype, t.shape, t.stride(), int(t.storage_offset()))
                )
        values = {name: _mapped(value, torch.Tensor, lambda t: views[id(t)]) for name, value in values.items()}
        return cls(names[: len(args)], values), buffers

    def on(self, buffers: Mapping[str, Any]) -> tuple[Args, Kwargs]:
        values = {
            name: _mapped(value, TensorView, lambda view: view.of(buffers)) for name, value in self.values.items()
        }
        return tuple(values.pop(name) for name in self.positional), values

    def view(self, name: str) -> TensorView | None:
        views: list[TensorView] = []
        _mapped(self.values.get(name), TensorView, views.append)
        return views[0] if views else None

    def wanted(self, outputs: Mapping[str, Any], buffers: Mapping[str, Any]) -> dict[str, Any]:
        """What a reference gives by argument, by buffer. A view's value is written into `buffers`. None is scratch."""
        wanted: dict[str, Any] = {}
        for name, value in {name: None if own is None else own.clone() for name, own in outputs.items()}.items():
            if (view := self.view(name)) is None:
                raise KernelpickError(f"the reference gave {show(name)}, which is not a tensor argument")
            if value is None:
                wanted.setdefault(view.buffer)
            elif view.layout:
                view.of(buffers).copy_(value)
                wanted[view.buffer] = buffers[view.buffer]
            else:
                wanted[view.buffer] = value
        return wanted


def written_by(call: Callable[[], object], buffers: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Those of `buffers` that `call` changes."""
    before = {name: bits(value).clone() for name, value in buffers.items() if isinstance(value, torch.Tensor)}
    call()
    return {name: buffers[name] for name, held in before.items() if not bits(buffers[name]).equal(held)}
