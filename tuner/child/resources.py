"""What a compiled kernel needs: registers, LDS, spills, scratch, and the occupancy that these allow."""

from __future__ import annotations

import hashlib
import re
import subprocess
import tempfile
from typing import Any

from kernelpick.core.hardware.target import Target
from kernelpick.kernels.authoring.launch import cdiv, triton

_SIMDS = 4  # In a compute unit, on AMD's CDNA and on NVIDIA alike.


def read(kernel: Any, target: Target) -> dict[str, Any]:
    """`occupancy` is in waves for each SIMD. On NVIDIA, `vgprs` is registers a thread and LDS is shared memory."""
    waves, lds_bytes = kernel.metadata.num_warps, kernel.metadata.shared
    used = _amd(kernel.asm["amdgcn"]) if target.backend == "hip" else _nvidia(kernel.asm["cubin"])
    workgroups = used["occupancy"] * _SIMDS // waves
    if lds_bytes:
        workgroups = min(workgroups, max(1, target.facts["lds_bytes"] // lds_bytes))
    lanes = waves * target.facts["wave_size"]
    return used | {"lds_bytes": lds_bytes, "lanes": lanes, "occupancy": workgroups * waves / _SIMDS}


def worst(kernels: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: (min if name == "occupancy" else max)(used[name] for used in kernels) for name in kernels[0]}


def code_hash(kernel: Any) -> str:
    """Equal for kernels with the same instructions and launch needs."""
    code = kernel.asm["amdgcn"] if "amdgcn" in kernel.asm else kernel.asm["ptx"]
    return hashlib.sha256(f"{kernel.metadata.shared} {code}".encode()).hexdigest()


def _amd(assembly: str) -> dict[str, Any]:
    def figure(label: str) -> int:
        found = re.search(rf"^[\s;.-]*{label}:\s+(\d+)", assembly, re.MULTILINE)
        return int(found[1]) if found else 0

    return {
        "vgprs": figure("NumVgprs"),
        "agprs": figure("NumAgprs"),
        "sgprs": figure("sgpr_count"),
        "spills": figure("vgpr_spill_count") + figure("sgpr_spill_count"),
        "scratch_bytes": figure("private_segment_fixed_size"),
        "occupancy": figure("Occupancy"),  # From registers alone: LLVM does not see Triton's dynamic LDS.
    }


def _nvidia(cubin: bytes) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    figures = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    scratch_bytes = figures["STACK"] + figures["LOCAL"]
    return {
        "vgprs": figures["REG"],
        "agprs": 0,
        "sgprs": 0,
        "spills": scratch_bytes // 4,
        "scratch_bytes": scratch_bytes,
        # A SIMD holds 512 registers a lane, handed out in eights, and at most 16 waves.
        "occupancy": min(16, 512 // (8 * cdiv(max(figures["REG"], 1), 8))),
    }
