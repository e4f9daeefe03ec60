"""The installed AITER's launcher and loader for this kernel. The loader needs no torch."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kernelpick.core.hardware.target import Target
from kernelpick.engines.excerpt import Excerpt, package_with

NAME = "aiter.triton_blockscale_gemm"
KERNEL = "GEMM-A8W8_BLOCKSCALE"
MODULE = "aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale"
AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
# AITER has no files for NVIDIA's GPUs. There its choice is taken to be that for this architecture.
LENDER = "gfx942"

Config = dict[str, Any]


def installed() -> Path | None:
    return package_with(MODULE)


def _function(root: Path, name: str, arch: Callable[[], str]) -> Any:
    return Excerpt(root, {"get_arch": arch, "arch_info": SimpleNamespace(get_arch=arch)}).get(MODULE, name)


def launcher(root: Path, target: Callable[[], Target]) -> Callable[..., Any]:
    launch: Callable[..., Any] = _function(root, "gemm_a8w8_blockscale", lambda: target().arch)
    return launch


def loader(root: Path, target: Callable[[], Target], lender: str = LENDER) -> Callable[..., Config]:
    """Gives what AITER picks for M, N and K."""
    load = _function(root, "_get_config", lambda: target().arch if target().backend == "hip" else lender)

    def chosen(m: int, n: int | None, k: int | None) -> Config:
        config, _ = load(m, n, k, backend="triton")
        return {name: v for name, v in config.items() if target().backend == "hip" or name not in AMD_OPTIONS}

    return chosen
