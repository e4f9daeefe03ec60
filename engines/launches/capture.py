"""One live launch, as a recording holds it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from kernelpick.core.errors import LeftAloneError
from kernelpick.engines.decorator.definition import Args, Kwargs
from kernelpick.engines.launches.arguments import dtype_name, encode
from kernelpick.engines.launches.contents import contents_of, refuse_an_address
from kernelpick.engines.launches.kernel import OPTIONS, TritonKernel, tiles_name

# Triton compiles for whether a pointer is a multiple of this, and on AMD for whether its storage is under 2 GiB.
_ALIGNMENT = 16


class Capture:
    def __init__(self, kernel: TritonKernel, args: Args, kwargs: Kwargs) -> None:
        self._kernel, self._args, self._kwargs = kernel, args, kwargs
        self._named = kernel.named(args, {k: v for k, v in kwargs.items() if k not in ("grid", "warmup")})
        shown = dict(self._named)
        self._grid = kernel.grid(kwargs["grid"], shown)
        if any(shown[name] is not value for name, value in self._named.items()):
            raise LeftAloneError("its grid function replaces arguments")
        self._storages: dict[int, tuple[int, int]] = {}

    @property
    def can_read(self) -> bool:
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def _view(self, tensor: torch.Tensor) -> dict[str, Any]:
        storage = tensor.untyped_storage()
        start = storage.data_ptr() - storage.data_ptr() % _ALIGNMENT
        # Two storages may wrap the same memory, as far as each one's tensor reaches.
        place, nbytes = self._storages.get(start, (len(self._storages), 0))
        self._storages[start] = place, max(nbytes, storage.data_ptr() + storage.nbytes() - start)
        return {
            "kind": "tensor", "buffer": place, "offset": tensor.data_ptr() - start if tensor.numel() else 0,
            "dtype": dtype_name(tensor.dtype), "size": list(tensor.shape), "stride": list(tensor.stride()),
        }  # fmt: skip

    def layout(self, roughly: bool = False) -> list[Any]:
        """What tells this launch from another. `roughly` takes sizes to the power of two, and no other variable."""

        def rough(tensor: torch.Tensor) -> list[Any]:
            return [dtype_name(tensor.dtype), *(size.bit_length() for size in tensor.shape)]

        def exact(tensor: torch.Tensor) -> dict[str, Any]:
            view = self._view(tensor)
            return view | {"offset": view["offset"] % _ALIGNMENT, "large": tensor.untyped_storage().nbytes() >> 31 > 0}

        arguments = {
            name: encode(value, rough if roughly else exact)
            for name, value in self._named.items()
            if self._kernel.is_constant(name) or not isinstance(value, int | float if roughly else float)
        }
        return [arguments, [size.bit_length() for size in self._grid] if roughly else self._grid]

    def whole(self, keep: Collection[str], save: Callable[[bytes], str]) -> dict[str, Any]:
        if not self.can_read:
            raise LeftAloneError("it was launched only inside a graph's capture, where tensors cannot be read")

        def tensor(name: str, value: torch.Tensor) -> dict[str, Any]:
            return self._view(value) | contents_of(name, value, keep, save, self._kernel.dotted)

        for name, value in self._named.items():
            refuse_an_address(name, value)
        arguments = {name: encode(value, functools.partial(tensor, name)) for name, value in self._named.items()}
        grids = {}
        if tuner := self._kernel.tuner:
            allowed = {tiles_name(config): config for config in tuner.allowed(self._args, self._kwargs)}
            grids = {name: self._kernel.grid(self._kwargs["grid"], self._named, c) for name, c in allowed.items()}
        buffers = [nbytes for _, nbytes in self._storages.values()]
        return {"arguments": arguments, "buffers": buffers, "grid": self._grid, "grids": grids}


def picked(kernel: TritonKernel) -> dict[str, Any]:
    """What its autotuner has just launched."""
    if not kernel.tuner:
        return {}
    config = kernel.layer.best_config
    options = {name: value for name, value in config.all_kwargs().items() if name in OPTIONS}
    return {"pick": {"tiles": tiles_name(config), "options": options}}
