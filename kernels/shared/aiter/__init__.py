"""AITER's kernels as variants. They are legal on AMD only, never a default, and import AITER only when they run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Config = Mapping[str, Any]
ON_AMD = "backend == 'hip'"


def call_into(out: Tensor, keyword: str, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
    """Has AITER write to `out` itself, so that no copy is timed. Releases without that keyword pay for one."""
    with torch.no_grad():
        if _takes(function, keyword):
            function(*args, **kwargs, **{keyword: out})
        else:
            out.copy_(function(*args, **kwargs))


@functools.cache
def _takes(function: Callable[..., Tensor], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters
