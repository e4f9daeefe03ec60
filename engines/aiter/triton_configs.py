"""AITER's JSON files for its Triton kernels."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelpick.core.errors import InputError, show
from kernelpick.core.hardware.target import Target, parse_target
from kernelpick.core.snapshot.imported.rows import ImportedRow
from kernelpick.core.snapshot.imported.rules import never_picked
from kernelpick.core.spec.imported import OPS
from kernelpick.core.values import Values
from kernelpick.engines.formats.json_file import config_of, read_object, write_object
from kernelpick.engines.formats.reading import Declined, Reading, folders

GEMM, MOE = "aiter.triton_gemm", "aiter.triton_moe"
_DEVICE = re.compile(r"(GFX[0-9A-F]{3,4}|MI3[0-9]{2}[AX])-(.*)")
_GEMM = re.compile(
    r"(?P<kernel>[A-Z][\w-]{0,90}?)(-B=(?P<B>[0-9]{1,9}))?(-N=(?P<N>[0-9]{1,9})-K=(?P<K>[0-9]{1,9}))?", re.A
)
_MOE = re.compile(r"MOE-([A-Z]\w{0,40})", re.ASCII)
_BUCKET = re.compile(r'"(M_[LG]EQ_[0-9]+|any|(small|medium|large)_M)"\s*:', re.IGNORECASE)
# The layouts, oldest first.
_BY_PRODUCT, _FLAT, _NESTED = range(3)
# The kernels that have small letters, or hyphens where their folders' names do not show them.
_IRREGULAR = (
    "GEMM-A16W16-gated",
    "GEMM-A16W16-ATOMIC",
    "FF-A16W16-fused",
    "BATCHED_GEMM_PREQUANT-AFP4WFP4",
    "BATCHED_GEMM-A8W8-A_PER_TOKEN_GROUP_PREQUANT_W_PER_BATCHED_TENSOR_QUANT",
    "FUSED-GEMM-A8W8_BLOCKSCALE-A16W16",
    "FUSED-GEMM-AFP4WFP4-A16W16",
)


def recognises(path: Path, text: str) -> bool:
    return bool(_DEVICE.fullmatch(path.stem.upper()) or _nested(path) or _BUCKET.search(text))


def _nested(path: Path) -> tuple[str, str, str] | None:
    """The architecture, backend and folder of `gfx950/triton/gemm/gemm_afp4wfp4/`."""
    match folders(path):
        case [folder, "gemm", "triton" | "gluon" as backend, arch, *_] if _DEVICE.fullmatch(f"{arch.upper()}-"):
            return arch, backend, folder
    return None


def read(path: Path, text: str, given: Target | None) -> Reading:
    document = read_object(text, path)
    if not any(_BUCKET.fullmatch(f'"{key.strip()}":') for key in document):
        raise Declined(
            f"{path} has none of the keys M_LEQ_x, M_GEQ_x, any and small_M. Of AITER's Triton files, only the GEMM "
            "and MoE files that go by the count of tokens are imported"
        )
    name, reading = path.stem.upper(), Reading(path, GEMM)
    gluon, layout = folders(path)[0] == "gluon", _FLAT
    if prefixed := _DEVICE.fullmatch(name):
        arch, name = parse_target(prefixed[1]).arch, prefixed[2]
        if prefixed[1].startswith("MI"):
            layout = _BY_PRODUCT
            reading.note(f"the prefix {prefixed[1]} is taken to mean {arch}")
    elif nested := _nested(path):
        arch, gluon, layout = parse_target(nested[0]).arch, nested[1] == "gluon", _NESTED
        name = name.replace("DEFAULT", _kernel_of(path, nested[2]), name.startswith("DEFAULT"))
    elif given and given.backend == "hip" and "GEMM" in name:
        arch = given.arch
        reading.note(f"it names no architecture; {arch} is from --target")
    else:
        raise InputError(
            f"{path} does not name its architecture and kernel. Name it as in gfx950-GEMM-A16W16-N=128-K=4096.json, "
            "or leave it in its folder, as in gfx950/triton/gemm/gemm_a16w16/"
        )
    if moe := _MOE.fullmatch(name):
        reading.op, family = MOE, Values(dtype=moe[1])
    elif (gemm := _GEMM.fullmatch(name)) and not name.startswith("MOE"):
        kernel = next((each for each in _IRREGULAR if _folder_of(each) == _folder_of(gemm["kernel"])), gemm["kernel"])
        if kernel not in path.stem:
            reading.note(f"its kernel is taken to be {kernel}")
        family = Values({size: int(gemm[size] or 0) for size in "BNK"}, kernel=kernel, gluon=gluon)
    else:
        raise Declined(f"{path} is not named KERNEL[-B=..][-N=..-K=..] or MOE-DTYPE, the only kinds that are imported")

    entries: dict[str, Values] = {}
    for spelt, entry in document.items():
        key = _respelt(spelt)
        if cause := never_picked(OPS[reading.op].rule, family, key):
            reading.rejected.append((f"key {show(spelt)}", f"it is never picked: {cause}"))
        elif key in entries:
            raise InputError(f"{path} has the key {key} twice; keep one")
        else:
            entries[key] = config_of(entry, f"{path}, key {key}")
    if entries:
        row = ImportedRow(
            reading.op, family, Target(arch), tuple(sorted(entries.items())), stack=(layout,), origin=str(path)
        )
        reading.rows.append(row)
    return reading


def _kernel_of(path: Path, folder: str) -> str:
    """A folder's name has underscores for the kernel's hyphens too. A neighbour's name tells which are which."""
    for neighbour in sorted(path.parent.glob("*=*.json")):
        if (gemm := _GEMM.fullmatch(neighbour.stem.upper())) and _folder_of(gemm["kernel"]) == folder:
            return gemm["kernel"]
    return folder.upper().replace("FUSED_", "FUSED-").replace("GEMM_", "GEMM-", 1)


def _folder_of(kernel: str) -> str:
    return kernel.lower().replace("-", "_")


def _respelt(key: str) -> str:
    key = key.strip().upper()
    return key if key.startswith("M_") else key.lower().replace("_m", "_M")


def layout_in(root: Path, arch: str, kernel: str) -> tuple[int]:
    """Where the AITER in this folder looks for a GEMM's files, as a row's `stack`."""
    nested = root / "ops/triton/configs" / arch / "triton/gemm" / _folder_of(kernel) / "DEFAULT.json"
    return (_NESTED if nested.is_file() else _FLAT,)


def write(rows: Sequence[ImportedRow]) -> Iterator[tuple[str, str]]:
    """Each file's path below AITER's `ops/triton/configs`, and its text.

    AITER looks for a shape's file only beside the kernel's default file, so that one's layout is used for all.
    """
    layouts = {(row.target, row.family): row.stack for row in rows}
    for row in rows:
        layout = layouts.get((row.target, Values(row.family, B=0, N=0, K=0)), row.stack)
        entries = sorted(row.entries, key=lambda entry: (entry[0] == "any", len(str(entry[0])), entry[0]))
        yield _path(row, layout == (_NESTED,)), write_object(entries)


def _path(row: ImportedRow, nested: bool) -> str:
    family, arch = row.family, row.target.arch.removeprefix("sm_")  # As Triton names it.
    if row.op == MOE:
        return f"moe/{arch}-MOE-{family['dtype']}.json"
    sizes = "".join(f"-{size}={family[size]}" for size in "BNK" if family[size])
    if nested:
        folder = f"{arch}/{'gluon' if family['gluon'] else 'triton'}/gemm/{_folder_of(family['kernel'])}"
        return f"{folder}/{family['kernel'] + sizes if sizes else 'DEFAULT'}.json"
    return f"gemm/{'gluon/' if family['gluon'] else ''}{arch}-{family['kernel']}{sizes}.json"
