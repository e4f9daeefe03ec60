"""The dtypes and shapes of a checkpoint's weights, from its safetensors headers. No weight is read."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelpick.core.errors import InputError
from kernelpick.engines.planner.names import OTHER_TOWER, place

FLOATS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32", "F64": "fp64"}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_KIND = re.compile(r"(.*?)[._](?:(q?weight|weight_packed|blocks)|((?:weight_)?scales?(?:_inv)?))")


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class Weight(NamedTuple):
    values: Tensor
    scales: Tensor | None

    @property
    def size(self) -> int:
        return math.prod(self.values.shape)

    @property
    def bits(self) -> int:
        """Of a stored element, which may pack several weights."""
        return int(found[0]) if (found := re.search(r"[0-9]{1,2}", self.values.dtype)) else 8


class Checkpoint(NamedTuple):
    """`weights` has each matrix by its layer and module. `problem` says why there are none, if there should be."""

    weights: dict[tuple[int, str], Weight]
    problem: str = ""


def checkpoint_of(tensors: Iterable[tuple[str, Tensor]]) -> Checkpoint:
    values, scales = {}, {}
    for name, tensor in tensors:
        if len(name) > 1000 or OTHER_TOWER.search(name):
            continue
        kind = _KIND.fullmatch(name)
        if kind and kind[3]:
            scales[place(kind[1])] = tensor
        elif len(tensor.shape) > 1 and (kind or name.endswith("proj")):
            values[place(kind[1] if kind else name)] = tensor
    return Checkpoint({key: Weight(tensor, scales.get(key)) for key, tensor in values.items()})


def read_folder(folder: Path) -> Checkpoint:
    """Of the files that engines load: not an adapter, and not Mistral's second copy under other names."""
    files = [file for file in sorted(folder.glob("*.safetensors")) if not file.name.startswith(("adapter", "consol"))]
    try:
        return checkpoint_of(tensor for file in files for tensor in _header(file))
    except InputError as error:
        return Checkpoint({}, str(error))


def _header(path: Path) -> Iterator[tuple[str, Tensor]]:
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(size) if size <= _MAX_HEADER_BYTES else b"")
        for name, entry in entries.items():
            if name != "__metadata__":
                dtype, shape = entry["dtype"], tuple(entry["shape"])
                if not re.fullmatch(r"\w{1,16}", dtype) or len(shape) > 8 or not all(0 <= n < 2**40 for n in shape):
                    raise ValueError(name)
                yield name, Tensor(dtype, tuple(map(int, shape)))
    except OSError as error:
        raise InputError(f"{path.name} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{path.name} has no safetensors header; it may be cut short, or a Git LFS pointer") from None
