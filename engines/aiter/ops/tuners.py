"""The candidates that AITER's own tuners would time. Each script runs as far as handing over its tasks."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from kernelpick.core.values import Values
from kernelpick.engines.aiter.installed import TUNERS, sources
from kernelpick.engines.aiter.ops.calls import swapped
from kernelpick.engines.aiter.tables import LAYOUTS


@functools.cache
def script_of(table: str) -> dict[str, Any]:
    """Its globals, with `tuner` and `args` as its command line leaves them."""
    from aiter.jit.utils.chip_info import get_cu_num
    from aiter.utility.base_tuner import TunerCommon

    path = sources() / TUNERS[table].script
    script: dict[str, Any] = {"__name__": "__main__", "__file__": str(path)}
    sys.path.append(str(path.parent))
    try:
        with swapped(sys, argv=[path.name, *TUNERS[table].options]), swapped(TunerCommon, run=lambda *_, **__: None):
            exec(compile(path.read_bytes(), path, "exec"), script)
    finally:
        torch.set_default_device(None)  # One of them sets it.
    script["tuner"].get_cu_num = get_cu_num  # The count that AITER looks rows up by.
    # The first would time the tasks, and the second build for them.
    script["mp_tuner"] = lambda tasks, *_, **__: [(task[0], 0, 0) for task in tasks]
    script["_opus_ensure_kids_compiled"] = None
    return script


@functools.lru_cache(maxsize=1)
def tasks(table: str, shape: Values) -> list[tuple[Any, ...]]:
    """What names each task, after the shape's key."""
    import pandas
    from aiter.jit.utils.chip_info import get_cu_num, get_gfx_runtime

    script = script_of(table)
    row = {**shape, LAYOUTS[table].tokens: shape["tokens"], "gfx": get_gfx_runtime(), "cu_num": get_cu_num()}
    return [info[1:] for info, _, _ in script["tuner"].tune(pandas.DataFrame([row]), None, script["args"])]


@functools.cache
def build_opus() -> None:
    """With every kernel of this architecture at once, since a module that is loaded cannot be loaded again."""
    script_of("aiter.bf16_gemm")  # Which puts this on the path.
    from opus_gemm_tune import _ensure_kids_compiled, a16w16_kernel_ids

    try:
        _ensure_kids_compiled(a16w16_kernel_ids)
    except RuntimeError as error:
        raise ImportError(str(error)) from error
