"""The hash of a variant's source: its function, and the functions, kernels and constants that it reaches."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any

from kernelpick.kernels.authoring.launch import Kernel

# Their versions are in the toolchain, or they do not decide what runs on the device.
_NOT_FOLLOWED = ("torch", "triton", "numpy", "kernelpick.core", "kernelpick.kernels.authoring.launch")


def source_of(run: Callable[..., None]) -> tuple[str, bool]:
    """The hash, and whether a Triton kernel was among what `run` reaches.

    It hashes text without comment lines, so it is the same under every version of Python.
    """
    return _hashed(set(), [("run", run)])


def kernel_source_of(function: Any, helpers: Sequence[Any]) -> str:
    """The hash of a Triton kernel's function, and of `helpers` that bear on its launch.

    Of its decorators only the innermost counts, so that editing a list of configs leaves the others' results current.
    """
    text = _text(function)
    if found := re.search(r"^( *@[\w.]*\bjit\b.*\n(?:(?! *@).*\n)*?)? *def ", text, re.MULTILINE):
        text = text[found.start() :]
    return _hashed({text}, [*_free_names(function), *(("helper", helper) for helper in helpers)])[0]


def _hashed(texts: set[str], pending: list[tuple[str, Any]]) -> tuple[str, bool]:
    seen: dict[int, Any] = {}
    compiles = False
    while pending:
        name, item = pending.pop()
        if _is_constant(item):
            texts.add(f"{name} = {item!r}")
        elif id(item) not in seen:
            seen[id(item)] = item
            compiles |= isinstance(item, Kernel) or _is_triton_kernel(item)
            pending += _reached(name, item, texts)
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:16], compiles


def _is_constant(item: Any) -> bool:
    if isinstance(item, tuple):
        return all(map(_is_constant, item))
    return isinstance(item, int | float | str) or type(item).__name__ in ("constexpr", "dtype")


def _is_triton_kernel(item: Any) -> bool:
    return type(item).__module__.startswith("triton.runtime") and hasattr(item, "fn")


def _is_followed(module: str | None) -> bool:
    return not any(f"{module}.".startswith(f"{prefix}.") for prefix in (*_NOT_FOLLOWED, *sys.stdlib_module_names))


def _reached(name: str, item: Any, texts: set[str]) -> Iterator[tuple[str, Any]]:
    if isinstance(item, Kernel) or _is_triton_kernel(item):
        yield name, item.fn
    elif isinstance(item, functools.partial):
        yield from ((name, item.func), *item.keywords.items(), *((f"{name}[{i}]", a) for i, a in enumerate(item.args)))
    elif inspect.isfunction(item):
        if _is_followed(item.__module__):
            texts.add(_text(item))
            yield from _free_names(item)
    elif inspect.ismethod(item):
        yield name, item.__func__
    elif callable(item) and not inspect.isclass(item):
        yield name, getattr(item, "__wrapped__", type(item).__call__)


def _text(function: Any) -> str:
    try:
        lines = inspect.getsource(function).splitlines()
    except OSError:  # Typed at a prompt, so there is no file to read.
        return function.__code__.co_code.hex()  # type: ignore[no-any-return]
    return "\n".join(line.rstrip() for line in lines if line.strip() and not line.lstrip().startswith("#"))


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _free_names(function: Any) -> Iterator[tuple[str, Any]]:
    names = _names_in(function.__code__)
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The name is not bound yet.
            found[name] = cell.cell_contents
    for name, value in found.items():
        if not isinstance(value, ModuleType):
            yield name, value
        elif _is_followed(value.__name__):
            yield from ((member, vars(value)[member]) for member in names if member in vars(value))
