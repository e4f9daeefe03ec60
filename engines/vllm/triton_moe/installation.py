"""Where the installed vLLM keeps its MoE kernel, and how its layer calls that."""

from __future__ import annotations

from pathlib import Path

from kernelpick.engines.excerpt import file_of, package_with

_FOLDER = "vllm.model_executor.layers.fused_moe"
MOE = f"{_FOLDER}.fused_moe"


def installed() -> Path | None:
    return package_with(MOE)


def skips_other_ranks(root: Path) -> bool:
    """Whether its layer leaves other ranks' pairs out of the sorting. vLLM 0.26 has the kernel write zeros for them."""
    layer = file_of(root, f"{_FOLDER}.experts.triton_moe")
    return layer.is_file() and b"ignore_invalid_experts" in layer.read_bytes()
