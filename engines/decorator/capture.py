"""Taking a kernel's launch out of a user's function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelpick.core.errors import KernelpickError
from kernelpick.core.values import Values, spell
from kernelpick.engines.decorator.definition import Args, Definition, Kwargs
from kernelpick.engines.decorator.serving import tuning
from kernelpick.engines.decorator.shapes import tensors_in
from kernelpick.kernels.authoring.tensors import poison

_EMPTY = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty, torch.Tensor.new_empty_strided}


class Poisoning(torch.overrides.TorchFunctionMode):
    """Uninitialised memory may hold an earlier run's answer, which would pass for that of a config that wrote none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _EMPTY and not result.is_meta:
            poison(result.detach())
        return result


def is_meta(args: Args, kwargs: Kwargs) -> bool:
    """Whether a launch has a tensor without storage."""
    return any(getattr(getattr(t, "base", t), "is_meta", False) for t in tensors_in((*args, *kwargs.values())))


@contextlib.contextmanager
def skipping_meta_launches() -> Iterator[None]:
    """Triton would launch on their null pointers, and its autotuner would time that and keep the result."""
    from triton.runtime import Autotuner, JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    def skipping(run: Callable[..., Any]) -> Callable[..., Any]:
        return lambda kernel, /, *args, **kwargs: None if is_meta(args, kwargs) else run(kernel, *args, **kwargs)

    runs = {kind: kind.run for kind in (Autotuner, JITFunction, InterpretedFunction)}
    for kind, run in runs.items():
        kind.run = skipping(run)
    try:
        yield
    finally:
        for kind, run in runs.items():
            kind.run = run


class _Found(BaseException):
    """Ends the user's function at the launch, through any `except Exception` on the way."""


def find_launch(definition: Definition, call: Callable[[], object], shape: Values) -> tuple[Args, Kwargs]:
    """The first launch of the kernel that an engine would look up as `shape`. Those before it run their defaults."""
    seen: list[Values] = []

    def intercept(launched: Definition, args: Args, kwargs: Kwargs) -> Any:
        if launched is definition and not kwargs["warmup"]:
            seen.append(definition.shape(args, kwargs))
            if seen[-1] == shape:
                raise _Found(args, kwargs)
        return launched.launch_any(launched.allowed(args, kwargs), args, kwargs, lambda *_: None)[1]

    tuning.intercept = intercept
    try:
        # Autograd would run a GPU's backward pass on another thread, which has no `intercept`.
        with Poisoning(), torch.autograd.set_multithreading_enabled(False):
            call()
    except _Found as found:
        return found.args
    finally:
        tuning.intercept = None
    if not seen:
        raise KernelpickError(f"the function never launched {definition.name}; it must call the decorated kernel")
    differing = {name: value for name, value in seen[0].items() if shape.get(name) != value}
    wanted = {name: value for name, value in shape.items() if seen[0].get(name) != value}
    raise KernelpickError(
        f"the function launched {definition.name} with {spell(differing)}, not "
        f"{spell(wanted)}, so no lookup would find the winner. "
        + (
            "Name the argument that is the size, with autotune(tokens=...), or tune at tokens 1"
            if "tokens" in differing and definition.tokens is None
            else "Make the function, its examples and the campaign agree"
        )
    )
