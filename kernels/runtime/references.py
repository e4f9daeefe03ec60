"""Each op's function again as `<name>_torch`: with the reference that the tuner checks against, and no kernel."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.op import Op


class _Thread(threading.local):
    refers = False


thread = _Thread()


def run_reference(op: Op, arguments: tuple[Any, ...], shape: Mapping[str, Any]) -> None:
    named = dict(zip(op.inputs(op.spec.shape(shape), Inputs("meta")), arguments, strict=True))
    with torch.no_grad():
        for name, value in op.reference(**named).items():
            if value is not None:
                named[name].copy_(value)


def reference_of(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def reference(*args: Any, **kwargs: Any) -> Any:
        before, thread.refers = thread.refers, True
        try:
            return function(*args, **kwargs)
        finally:
            thread.refers = before

    reference.__module__ = "kernelpick.kernels"
    reference.__name__ = reference.__qualname__ = f"{function.__name__}_torch"
    reference.__doc__ = f"`{function.__name__}` by its reference: plain PyTorch, in higher precision until the result."
    return reference
