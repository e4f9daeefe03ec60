"""What a compiled kernel needs: registers, LDS, spills, scratch, and the occupancy that these allow."""

from __future__ import annotations

import functools
import hashlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import Any

from kernelpick.core.hardware.target import Target
from kernelpick.kernels.authoring.launch import cdiv, triton

_SIMDS = 4  # In a compute unit, on AMD's CDNA and on NVIDIA alike.


def of_assembly(text: str) -> Any:
    """An AMD kernel that Triton did not compile, in the form of one that it did. Its LDS is what it declares."""
    waves = cdiv(_figure(text, "max_flat_workgroup_size"), _figure(text, "wavefront_size"))
    metadata = SimpleNamespace(num_warps=waves, shared=_figure(text, "group_segment_fixed_size"))
    return SimpleNamespace(asm={"amdgcn": text}, metadata=metadata, hash=text)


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


def _figure(assembly: str, label: str) -> int:
    """The greatest, where it has several kernels."""
    return max(map(int, re.findall(rf"^[ \t;.-]*{label}:\s+(\d+)", assembly, re.MULTILINE)), default=0)


def _amd(assembly: str) -> dict[str, Any]:
    figure = functools.partial(_figure, assembly)
    # FlyDSL's assembly has only the metadata. A CDNA SIMD has 512 registers a lane for both kinds, and 8 waves.
    registers, agprs = figure("vgpr_count"), figure("agpr_count")
    waves = min(8, 512 // (8 * cdiv(max(registers, 1), 8)))
    return {
        "vgprs": figure("NumVgprs") or registers - agprs,
        "agprs": figure("NumAgprs") or agprs,
        "sgprs": figure("sgpr_count"),
        "spills": figure("vgpr_spill_count") + figure("sgpr_spill_count"),
        "scratch_bytes": figure("private_segment_fixed_size"),
        "occupancy": figure("Occupancy") or waves,  # From registers alone: LLVM does not see Triton's dynamic LDS.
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
