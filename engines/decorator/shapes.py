"""A launch's arguments as a shape: the size that is `tokens`, the rest of the key, and the tensors' dtypes."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from kernelpick.core.errors import InputError, show
from kernelpick.core.hardware.target import FACT_NAMES
from kernelpick.core.spec.fields import MAX_SIZE, Field
from kernelpick.core.values import Value, Values, content_hash

DTYPES = "dtypes"
# What Triton kernels call the size that changes from call to call, most telling first.
TOKEN_NAMES = ("tokens", "num_tokens", "n_tokens", "M", "T", "seq_len", "seqlen", "n_rows", "n_elements")
MAX_TEXT = 200
_TAKEN = FACT_NAMES | {"op", "target", "toolchain", "variant", "tokens", "config", DTYPES}
_SHORT = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
_LONG = {short: name for name, short in _SHORT.items()}


def free_name(name: str) -> str:
    """An argument's name as a field or a parameter."""
    return f"{name}_" if name in _TAKEN else name


def _dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return _SHORT.get(name, name)


def parse_dtypes(text: str) -> tuple[Any, ...]:
    """Triton's own dtypes, which a reinterpreted tensor has, stay text."""
    return tuple(getattr(torch, _LONG.get(name, name), name) for name in text.split("-"))


def plain(value: Any) -> Value:
    """Whole numbers and booleans as they are, and anything else as text that is the same in every process."""
    if isinstance(value, enum.Enum):
        return value.name
    if type(value).__name__ == "constexpr":
        return plain(value.value)
    if isinstance(value, torch.Tensor | torch.dtype):
        return _dtype_name(getattr(value, "dtype", value))
    if isinstance(value, bool):
        return value
    if hasattr(value, "__index__") and abs(number := operator.index(value)) <= MAX_SIZE:
        return number
    if isinstance(value, tuple | list):
        text = f"({' '.join(str(plain(item)) for item in value)})"
    else:
        text = getattr(value, "__name__", None) or str(value)
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 16]}{content_hash(text)[:16]}"


def is_size(value: Value) -> bool:
    return isinstance(value, int) and value >= 0


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    """Triton's stand-ins for tensors too, and those inside tuples and tensor descriptors."""
    for value in values:
        if hasattr(value, "data_ptr"):
            yield value
        elif isinstance(value, tuple):
            yield from tensors_in(value)
        elif hasattr(getattr(value, "base", None), "data_ptr"):
            yield value.base


def shape_of(named: Mapping[str, Any], keys: Sequence[str], tokens: str | None, is_guess: bool) -> Values:
    """`named` has a launch's arguments in the order of the kernel's parameters. Without `tokens` the size is 1.

    Where `tokens` was guessed from its name and holds no size, it is one more key.
    """
    size = 1 if tokens is None else plain(named.get(tokens))
    if not is_size(size):
        if not (tokens and is_guess):
            raise InputError(f"{tokens} is {show(size)}, so it cannot be tokens; name another argument with `tokens=`")
        size, keys = 1, [*keys, tokens]
    dtypes = "-".join(_dtype_name(tensor.dtype) for tensor in tensors_in(named.values()))
    family = {free_name(name): plain(named.get(name)) for name in keys}
    return Values(family, tokens=int(size), dtypes=plain(dtypes or "none"))


def fields_of(shapes: Sequence[Mapping[str, Value]]) -> list[Field]:
    """Fields that admit these shapes: any number, either flag, and the texts that they have."""
    fields = []
    for name in (name for name in shapes[0] if name != "tokens"):
        values: list[Any] = list(dict.fromkeys(shape[name] for shape in shapes))
        if all(isinstance(value, str) for value in values):
            fields.append(Field(name, values[0], values))
        elif any(isinstance(value, str) for value in values):
            raise InputError(f"{name} is a number in one example and not in another, in {show(values)}; keep one kind")
        elif isinstance(values[0], bool):
            fields.append(Field(name, values[0]))
        else:
            fields.append(Field(name, minimum=0 if min(values) >= 0 else -MAX_SIZE))
    return fields
