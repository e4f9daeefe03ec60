"""A launch's arguments as JSON, and back."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from triton.runtime.jit import KernelInterface, TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpick.core.errors import LeftAloneError, show
from kernelpick.core.values import canonical_json


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise LeftAloneError(f"this torch has no dtype {show(name)}")
    return dtype


def encode(value: Any, tensor: Callable[[torch.Tensor], Any] = lambda tensor: dtype_name(tensor.dtype)) -> Any:
    def group(kind: str, items: Any, fields: Any = ()) -> dict[str, Any]:
        return {"kind": kind, "items": [encode(item, tensor) for item in items], "fields": list(fields)}

    match value:
        case None | bool():
            return value
        case int():  # An enum's member compiles as its number does.
            return int(value)
        case str():
            return str.__str__(value)
        case float():
            return {"kind": "float", "name": repr(float(value))}
        case torch.Tensor():
            return tensor(value)
        case torch.dtype():
            return {"kind": "torch_dtype", "name": dtype_name(value)}
        case tl.constexpr():
            return group("constexpr", [value.value])
        case tl.dtype() if tl.dtype.is_dtype(str(value)):
            return {"kind": "dtype", "name": str(value)}
        case tuple() | list():
            return group("list" if isinstance(value, list) else "tuple", value, getattr(value, "_fields", ()))
        case TensorWrapper():
            return group("reinterpreted", [value.base, value.dtype])
        case TensorDescriptor():
            fields = [field.name for field in dataclasses.fields(value)]
            return group("descriptor", (getattr(value, name) for name in fields), fields)
        case KernelInterface():
            return {"kind": "function", "name": f"{value.fn.__module__}:{value.fn.__qualname__}"}
    raise LeftAloneError(f"an argument is a {type(value).__module__}.{type(value).__name__}, which cannot be recorded")


def decode(argument: Any, tensor: Callable[[Any], torch.Tensor]) -> Any:
    """`argument` is as `reading` gives it."""
    kind = getattr(argument, "kind", None)
    items = [decode(item, tensor) for item in getattr(argument, "items", ())]
    match kind:
        case "tensor":
            return tensor(argument)
        case "float":
            return float(argument.name)
        case "torch_dtype":
            return dtype_named(argument.name)
        case "dtype":
            return tl.dtype(argument.name)
        case "constexpr":
            return tl.constexpr(*items)
        case "list":
            return items
        case "tuple":
            return _named_tuple(tuple(argument.fields))(*items) if argument.fields else tuple(items)
        case "reinterpreted":
            return TensorWrapper(*items)
        case "descriptor":
            return TensorDescriptor(**dict(zip(argument.fields, items, strict=True)))
        case "function":
            module, _, name = argument.name.partition(":")
            if not isinstance(found := getattr(sys.modules.get(module), "__dict__", {}).get(name), KernelInterface):
                raise LeftAloneError(f"it takes the function {name} of {module}; name that with --module too")
            return found
    return argument


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Fields", fields)  # noqa: PYI024, RUF100


def trait(value: Any) -> Any:
    """What a kernel's code depends on, of an argument that is not declared a constant."""
    if value is None or isinstance(value, int | float):
        return None
    if isinstance(value, tuple):
        return tuple(map(trait, value))
    if hasattr(value, "data_ptr"):
        return dtype_name(value.dtype)
    return trait(value.base) if isinstance(value, TensorDescriptor) else canonical_json(encode(value))
