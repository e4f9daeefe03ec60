"""Ops, and the interface for writing more.

Each op's function resolves for its tensors' device and launches the choice. The functions are those that
the folders under `ops/` export, and each has its reference beside it, as `gemm_torch`.
"""

from __future__ import annotations

from typing import Any

from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.op import Default, Param
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.launch import device_function, kernel, workspace
from kernelpick.kernels.authoring.op import Op, Variant
from kernelpick.kernels.authoring.tolerance import Tolerance
from kernelpick.kernels.registry import builtin_exports as _builtin_exports
from kernelpick.kernels.runtime.dispatch import report_step, use_resolver
from kernelpick.kernels.runtime.hardware import target_name
from kernelpick.kernels.runtime.updates import adopt_update, prepare_update, staged_update
from kernelpick.kernels.runtime.warming import warm_up

__all__ = [
    "Default",
    "Field",
    "Inputs",
    "Op",
    "Param",
    "Tolerance",
    "Variant",
    "adopt_update",
    "device_function",
    "kernel",
    "prepare_update",
    "report_step",
    "staged_update",
    "target_name",
    "use_resolver",
    "warm_up",
    "workspace",
]

_functions = _builtin_exports()
globals().update(_functions)
__all__ += list(_functions)


def __getattr__(name: str) -> Any:
    # Its presence tells type checkers that this module has more names than they can see.
    raise AttributeError(f"kernelpick.kernels has no {name!r}; its ops are {', '.join(sorted(_functions))}")
