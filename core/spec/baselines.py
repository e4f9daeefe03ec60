"""What a speed-up is over, in words that keep it from being read as a lead over the best public kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

# Their PyTorch variant is `kernels.experts.eager`, which is there to run anywhere and is some 100 times slower.
_MXFP4_EXPERTS = ("moe_stage1", "moe_stage2")


class Baseline(NamedTuple):
    name: str
    note: str


def baseline_of(op: str, result: Mapping[str, Any] | None) -> Baseline:
    """`result` is a family's, as a campaign records it."""
    name = (result or {}).get("baseline", "PyTorch")
    if name == "PyTorch" and op in _MXFP4_EXPERTS:
        return Baseline(
            "unfused PyTorch",
            "The baseline is this op's unfused PyTorch variant, which dequantizes the MXFP4 weights on every call "
            "and multiplies in fp32. It is not the best public kernel: expect a far smaller gain over an engine's own.",
        )
    what = {"PyTorch": "own variant in eager PyTorch", "default": "default config"}.get(name, f"own {name} variant")
    return Baseline(name, f"The baseline is this op's {what}. It is no comparison with the best public kernel.")
