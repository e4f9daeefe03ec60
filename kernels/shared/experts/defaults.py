"""The untuned choices of both stages."""

from __future__ import annotations

from kernelpick.core.spec.op import Default

_FEW = "tokens * top_k <= 8 * experts"
# Only gfx950 converts scaled FP4 in hardware.
_NATIVE = "arch == 'gfx950'"

DEFAULTS = [
    Default("bit_planes", {"block_m": 8, "block_k": 256, "num_stages": 4}, "tokens * top_k <= 8"),
    Default("bit_planes", {"block_m": 8, "block_n": 128, "num_stages": 3}, "tokens * top_k <= 2 * experts"),
    Default("bit_planes", {"block_n": 128, "num_stages": 3}, _FEW),
    Default("bit_planes", {"block_m": 32, "block_n": 128, "num_stages": 3}, "tokens * top_k <= 32 * experts"),
    Default("bit_planes", {"block_m": 64, "block_n": 128, "num_stages": 3}, "tokens * top_k <= 96 * experts"),
    Default("bit_planes", {"block_m": 128, "block_n": 128, "num_stages": 3}),
    Default("scaled_dot", {"block_k": 256}, f"{_NATIVE} and {_FEW}"),
    Default("scaled_dot", {"block_m": 32, "block_n": 128}, _NATIVE),
    Default("software", {}, _FEW),
    Default("software", {"block_m": 64, "block_k": 64}),
    Default("torch", {}),
]
