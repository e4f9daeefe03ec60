"""Calls without their tensors, from which their kernels can be compiled again, at any size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from kernelpick.core.values import Values
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.op import Op


class Placeholder(NamedTuple):
    """All that a compiler sees of a tensor."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int
    storage_bytes: int

    def without_storage(self) -> torch.Tensor:
        step = self.dtype.itemsize
        storage = torch.empty(max(self.storage_bytes // step, 1) + 16, dtype=self.dtype, device="meta")
        return storage.as_strided(self.size, self.stride, self.misalignment // step)

    def resized(self, before: torch.Tensor, after: torch.Tensor) -> Placeholder:
        """Changed as the op's own example of this argument changes. A view of a wider tensor keeps its strides."""
        if len(self.size) != before.dim():
            return self
        size = tuple(
            new if old == own else own for own, old, new in zip(self.size, before.shape, after.shape, strict=True)
        )
        if size == self.size:
            return self
        stride = _dense(size) if self.stride == _dense(self.size) else self.stride
        reach = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
        return self._replace(size=size, stride=stride, storage_bytes=reach * self.dtype.itemsize)


def _dense(size: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(size[axis + 1 :]) for axis in range(len(size)))


class Call(NamedTuple):
    op: Op
    device: int
    shape: Mapping[str, Any]
    arguments: tuple[Any, ...]

    @classmethod
    def of(cls, op: Op, device: int, shape: Mapping[str, Any], arguments: tuple[Any, ...]) -> Call:
        described = (
            Placeholder(tuple(a.shape), a.stride(), a.dtype, a.data_ptr() & 15, a.untyped_storage().size())
            if isinstance(a, torch.Tensor)
            else a
            for a in arguments
        )
        return cls(op, device, shape, tuple(described))

    @property
    def family(self) -> tuple[Any, ...]:
        return self.op, self.device, Values(self.shape, tokens=0)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for calls that differ only in their size."""
        traits = ((a.stride, a.dtype, a.misalignment) if isinstance(a, Placeholder) else a for a in self.arguments)
        return *self.family, *traits

    def stand_ins(self) -> list[Any]:
        return [a.without_storage() if isinstance(a, Placeholder) else a for a in self.arguments]

    def at(self, sizes: Iterable[int]) -> Iterable[Call]:
        """The same call at other token counts."""
        before = self._example(self.shape["tokens"])
        for tokens in sizes:
            arguments = (
                own.resized(old, new) if isinstance(own, Placeholder) and isinstance(old, torch.Tensor) else own
                for own, old, new in zip(self.arguments, before, self._example(tokens), strict=True)
            )
            yield self._replace(shape={**self.shape, "tokens": tokens}, arguments=tuple(arguments))

    def _example(self, tokens: int) -> list[Any]:
        return list(self.op.inputs(self.op.spec.shape({**self.shape, "tokens": tokens}), Inputs("meta")).values())
