"""`moe_experts` with AITER's variant made legal on the CPU."""

from dataclasses import replace

from kernelpick.kernels.ops import moe_experts

VARIANTS = [replace(v, supports="True") if v.needs else v for v in moe_experts.OP.variants]
MOE = replace(moe_experts.OP, name="cpu_moe_experts", variants=VARIANTS)
