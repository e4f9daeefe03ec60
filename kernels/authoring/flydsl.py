"""Compiling FlyDSL kernels to assembly, with no GPU and no ROCm."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from kernelpick.core.files import write_whole
from kernelpick.core.hardware.target import Target
from kernelpick.core.settings import Settings

# FlyDSL links before it writes its assembly. That binary is never run or cached, so the object file will do for it.
_LINKER = 'while [ "$#" -gt 3 ]; do shift; done; cp "$1" "$3"'


@functools.cache
def work_without_rocm(target: Target) -> Path:
    """Sets this process up so, for good. Gives the folder that stands for ROCm."""
    folder = Settings.from_environment().cache_folder.absolute() / "no-rocm" / target.arch
    tools = {"llvm/bin/ld.lld": _LINKER, "bin/rocminfo": f"echo {target.arch}", "bin/hipconfig": "printf 7.2.0"}
    for name, script in tools.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, f"#!/bin/sh\n{script}\n".encode(), 0o777)
    os.environ.update(dict.fromkeys(("ROCM_PATH", "ROCM_HOME"), str(folder)))
    os.environ.update(dict.fromkeys(("ARCH", "FLYDSL_GPU_ARCH"), target.arch))
    os.environ.update(COMPILE_ONLY="1", FLYDSL_DUMP_IR="1", FLYDSL_RUNTIME_ENABLE_CACHE="0")
    os.environ["PATH"] = os.pathsep.join([str(folder / "bin"), os.environ.get("PATH", os.defpath)])
    return folder


def assembly_of(call: Callable[[], object]) -> list[str]:
    """Of each kernel that `call` compiles. FlyDSL compiles none twice in a process."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FLYDSL_DUMP_DIR"] = folder
        call()
        return [path.read_text() for path in sorted(Path(folder).glob("*/*_final_isa.s"))]
