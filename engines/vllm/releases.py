"""The releases of vLLM whose layers the plugin takes. It reaches into them, so it lists only those that are tested."""

from __future__ import annotations

import functools
from typing import Any

RELEASES = ("0.26", "0.36")


@functools.cache
def setting() -> dict[str, Any]:
    """What decides which kernels this process's vLLM runs. Each family has it, so evidence is for one setting."""
    import vllm
    from vllm._aiter_ops import rocm_aiter_ops

    return {"release": ".".join(vllm.__version__.split(".")[:2]), "aiter": bool(rocm_aiter_ops.is_enabled())}
