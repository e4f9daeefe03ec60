"""The installed AITER's files: its tables, its tuners and what it has built. Importing it needs a GPU, so none does."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import mmap
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kernelpick.core.snapshot.imported.rows import ImportedRow
from kernelpick.engines.aiter.tables import LAYOUTS

OPUS = "module_deepgemm_opus"
# The variable that names each table's file, in place of all that AITER ships.
VARIABLES = {
    f"aiter.{table}": f"AITER_CONFIG_{name}"
    for table, name in {
        "bf16_gemm": "GEMM_BF16",
        "a8w8_gemm": "GEMM_A8W8",
        "a8w8_bpreshuffle_gemm": "GEMM_A8W8_BPRESHUFFLE",
        "a8w8_blockscale_gemm": "GEMM_A8W8_BLOCKSCALE",
        "a8w8_blockscale_bpreshuffle_gemm": "GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE",
        "a4w4_blockscale_gemm": "GEMM_A4W4",
        "bf16_batched_gemm": "BF16_BATCHED_GEMM",
        "a8w8_batched_gemm": "A8W8_BATCHED_GEMM",
        "mxscale_batched_gemm": "BATCHED_GEMM_A8W8_BLOCKSCALE_MXSCALE",
        "fmoe": "FMOE",
        "fhmoe": "FHMOE",
    }.items()
}


@dataclass(frozen=True)
class Tuner:
    """AITER's own tuner of one table.

    Attributes:
        script: Its path below `csrc`.
        modules: For each library whose rows are compiled in, the module that serves them.
        by_size: Whether those hold a kernel for each size, and run the old one silently. Else they hold names.
        unread: The field that AITER does not tell rows apart by, so that one row serves all its values.
    """

    script: str
    options: tuple[str, ...] = ("--splitK",)
    modules: Mapping[str, str] = field(default_factory=dict)
    by_size: bool = False
    unread: str = ""


def _ck(name: str) -> dict[str, str]:
    return {"ck": f"module_gemm_{name}", "cktile": f"module_gemm_{name}_cktile"}


_BLOCKSCALE = "ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_tune.py"
TUNERS = {
    "aiter.bf16_gemm": Tuner("gemm_a16w16/gemm_a16w16_tune.py", (), {"opus": OPUS}),
    "aiter.a8w8_gemm": Tuner("ck_gemm_a8w8/gemm_a8w8_tune.py", modules=_ck("a8w8"), by_size=True, unread="q_dtype_w"),
    "aiter.a8w8_bpreshuffle_gemm": Tuner(
        "ck_gemm_a8w8_bpreshuffle/gemm_a8w8_bpreshuffle_tune.py", modules=_ck("a8w8_bpreshuffle"), by_size=True
    ),
    "aiter.a8w8_blockscale_gemm": Tuner(_BLOCKSCALE, modules=_ck("a8w8_blockscale")),
    "aiter.a8w8_blockscale_bpreshuffle_gemm": Tuner(
        _BLOCKSCALE, ("--splitK", "--preshuffle"), _ck("a8w8_blockscale_bpreshuffle")
    ),
    "aiter.a4w4_blockscale_gemm": Tuner(
        "ck_gemm_a4w4_blockscale/gemm_a4w4_blockscale_tune.py", modules=_ck("a4w4_blockscale")
    ),
    "aiter.fmoe": Tuner("ck_gemm_moe_2stages_codegen/gemm_moe_tune.py", (), unread="act_type"),
}


def package() -> Path | None:
    spec = importlib.util.find_spec("aiter")
    return Path(spec.origin).parent if spec and spec.origin else None


def _package() -> Path:
    found = package()
    assert found
    return found


def sources() -> Path:
    """`csrc`, which a wheel keeps in `aiter_meta`."""
    parents = (os.environ.get("AITER_META_DIR"), _package().with_name("aiter_meta"), _package().parent)
    folders = [Path(parent, "csrc") for parent in parents if parent]
    return next(filter(Path.is_dir, folders), folders[-1])


def table_files(table: str, variables: Mapping[str, str]) -> list[Path]:
    """Those that AITER merges under these variables, in its order."""
    if named := variables.get(VARIABLES[table]):
        paths = list(map(Path, named.split(os.pathsep)))
    else:
        folder, name = _package() / "configs", LAYOUTS[table].file
        models = (path for path in folder.glob(f"model_configs/*{name}*.csv") if "untuned" not in path.name)
        paths = [folder / f"{name}.csv", *models]
    return [path for path in paths if path.is_file()]


def digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths) if path.is_file())).hexdigest()[:8]


def release_of(table: str) -> str:
    """Changes with AITER's version and with the table's tuner, and so whenever a kernel's number may have."""
    return digest([_package() / "_version.py", *(sources() / TUNERS[table].script).parent.glob("*.py")])


def library_of(config: Mapping[str, object]) -> str:
    """Two tables have no column for it."""
    return str(config.get("libtype", "asm" if "_ZN" in str(config.get("kernelName")) else "ck"))


def module_of(row: ImportedRow) -> str | None:
    """The module that must be built with this row for it to take effect, if any."""
    return TUNERS[row.op].modules.get(library_of(row.entries[0][1])) if row.op in TUNERS else None


def is_built(row: ImportedRow) -> bool:
    if (module := module_of(row)) is None:
        return True
    (tokens, config), folder = row.entries[0], _jit_folder()
    binary = folder / f"{module}.so"
    try:
        if module == OPUS:
            compiled = json.loads((folder / "build" / "compiled_kids_opus.json").read_bytes())
            return binary.exists() and config["solidx"] in compiled
        if TUNERS[row.op].by_size:
            # The table that the build generated. One that is newer than the binary is of a build that failed.
            (header,) = folder.glob(f"build/{module}/blob/*_lookup.h")
            key = f'{{"{row.target.arch}", {row.target.units}, {tokens}, {row.family["N"]}, {row.family["K"]}}},'
            entry = re.search(rf"{re.escape(key)}[\s\\]*{re.escape(config['kernelName'])}\b", header.read_text())
            return bool(entry) and header.stat().st_mtime <= binary.stat().st_mtime
        with binary.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(f"{config['kernelName']}\0".encode()) >= 0
    except (OSError, ValueError):
        return False


def _jit_folder() -> Path:
    own = _package() / "jit"
    return Path(os.environ.get("AITER_JIT_DIR") or (own if os.access(own, os.W_OK) else Path.home() / ".aiter/jit"))
