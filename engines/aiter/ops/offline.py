"""AITER's FlyDSL candidates where there is no GPU: listed by its tuners, and compiled as its wheels' builds do."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import json
import os
import tempfile
from pathlib import Path

from kernelpick.core.errors import InputError
from kernelpick.core.files import write_whole
from kernelpick.core.hardware.target import Target
from kernelpick.core.snapshot.imported.rows import ImportedRow
from kernelpick.core.snapshot.imported.rules import moe_size
from kernelpick.core.spec.fields import family_of
from kernelpick.core.values import Values
from kernelpick.engines.aiter.export import table_text
from kernelpick.kernels.authoring.flydsl import assembly_of, work_without_rocm
from kernelpick.kernels.authoring.op import Shape
from kernelpick.kernels.shared.aiter import Config

_MOE = "aiter.fmoe"


@functools.cache
def import_aiter(target: Target) -> None:
    """With a build folder of its own, which holds what stands for the one module that the import needs."""
    if not (units := target.facts["units"]):
        raise InputError(f"AITER lists its kernels by the count of compute units. Give it, as in {target.arch}:256")
    (folder := work_without_rocm(target) / "aiter").mkdir(exist_ok=True)
    write_whole(folder / "module_aiter_core.py", b"from kernelpick.engines.aiter.ops.enums import *\n")
    os.environ.update(AITER_JIT_DIR=str(folder), GPU_ARCHS=target.arch, CU_NUM=str(units), AITER_REBUILD="0")
    importlib.import_module("aiter")


def assemble(table: str, config: Config, shape: Shape, target: Target) -> list[str]:
    import_aiter(target)
    tokens, device = shape["tokens"], Target(target.arch, target.facts["units"])
    entry = (moe_size(tokens), Values(config)) if table == _MOE else (tokens, Values(config, libtype="flydsl"))
    module = f"aiter.aot.flydsl.{'moe' if table == _MOE else 'gemm'}"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "row.csv")).write_text(
            table_text(table, [ImportedRow(table, family_of(shape), device, (entry,))])
        )
        jobs = importlib.import_module(module).parse_csv(str(path))
    # Each of a MoE's stages is listed with a bias too.
    return [text for job in jobs if not job.get("enable_bias") for text in _compiled(module, json.dumps(job))]


@functools.lru_cache(maxsize=1024)
def _compiled(module: str, job: str) -> list[str]:
    def compile_it() -> None:
        with contextlib.redirect_stdout(io.StringIO()) as said:
            result = importlib.import_module(module).compile_one_config(**json.loads(job))
        if result["compile_time"] is None:
            raise RuntimeError(said.getvalue().rpartition("[FAIL]")[2].strip())

    return assembly_of(compile_it)
