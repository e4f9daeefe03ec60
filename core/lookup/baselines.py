"""What a speed-up is over, in words that keep it from being read as a lead over the best public kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from kernelpick.core.snapshot.document import shipped
from kernelpick.core.spec.op import PYTORCH


class Baseline(NamedTuple):
    name: str
    note: str


def baseline_of(op: str, result: Mapping[str, Any] | None) -> Baseline:
    """`result` is a family's, as a campaign records it."""
    name = (result or {}).get("baseline", PYTORCH)
    if name == PYTORCH and op in shipped().ops:  # Release 0.1.0 recorded no finer name.
        name = shipped().ops[op].baseline
    if name == "unfused PyTorch":
        return Baseline(
            name,
            "The baseline is this op's unfused PyTorch variant, which dequantizes the MXFP4 weights on every call "
            "and multiplies in fp32. It is not the best public kernel: expect a far smaller gain over an engine's own.",
        )
    what = {"PyTorch": "own variant in eager PyTorch", "default": "default config"}.get(name, f"own {name} variant")
    return Baseline(name, f"The baseline is this op's {what}. It is no comparison with the best public kernel.")
