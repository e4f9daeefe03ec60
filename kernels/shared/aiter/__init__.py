"""AITER's kernels as variants. They are legal on AMD only, never a default, and import AITER only when they run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kernelpick.kernels.authoring.building import building

Config = Mapping[str, Any]
ON_AMD = "backend == 'hip'"


@functools.cache
def watch_builds() -> None:
    """Has the tuner wait for AITER's builds. One that fails would fail for every config, so it is an import's error."""
    from aiter.jit import core

    build = core.build_module

    @functools.wraps(build)
    def watched(*args: Any, **kwargs: Any) -> Any:
        name = args[0] if args else kwargs["md_name"]
        try:
            with building(f"AITER's {name}"):
                return build(*args, **kwargs)
        except RuntimeError as error:
            raise ImportError(f"AITER could not build {name}: {error}") from error

    core.build_module = watched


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
