"""Overriding vLLM's own Triton kernels in a worker, and saying which were."""

from __future__ import annotations

import importlib.util
import logging
from typing import Any

from vllm import envs

from kernelpick.engines.launches.overrides import Overrides

KIND = "kernels"
_log = logging.getLogger("vllm.kernelpick")


def _register(name: str, kernel: Any) -> None:
    from vllm.triton_utils.dispatcher import register_kernels

    register_kernels({name: kernel})


def override_kernels(arch: str) -> Overrides | None:
    """0.36 has a registry for this."""
    if envs.VLLM_BATCH_INVARIANT:  # A config that depends on the batch's size may round differently.
        _log.info("kernelpick: left vLLM's Triton kernels: VLLM_BATCH_INVARIANT is set")
        return None
    overrides = Overrides(_log, _register if importlib.util.find_spec("vllm.triton_utils.dispatcher") else None)
    overrides.apply(arch)
    return overrides


def kernel_census(overrides: Overrides) -> dict[str, list[dict[str, Any]]]:
    """A kernel counts as taken once a launch has had a winner."""
    found: dict[str, list[dict[str, Any]]] = {"taken": [], "left": []}
    reasons = dict(overrides.left)
    for name, own in sorted(overrides.applied.items()):
        if own.served:
            low, high = min(own.served), max(own.served)
            sizes = str(low) if low == high else f"{len(own.served)} sizes from {low} to {high}"
            found["taken"].append({"kind": KIND, "what": name.rpartition(".")[2], "layers": 1, "sizes": sizes})
        else:
            reasons[name] = "no launch had a winner"
    for name, why in sorted(reasons.items()):
        found["left"].append({"kind": KIND, "what": name.rpartition(".")[2], "layers": 1, "why": why})
    return found
