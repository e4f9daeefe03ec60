"""Finding the files to import, and telling their formats apart."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelpick.core.errors import InputError
from kernelpick.core.hardware.target import Target
from kernelpick.core.snapshot.imported.rows import ImportedRow
from kernelpick.core.text import decode
from kernelpick.engines.aiter import csv_rows as aiter_csv
from kernelpick.engines.aiter import triton_configs as aiter_triton
from kernelpick.engines.formats import nearest
from kernelpick.engines.formats.reading import Declined, Reading
from kernelpick.engines.tunableop import results as tunableop
from kernelpick.engines.tunableop.lines import is_tunableop
from kernelpick.store import bundle

MAX_BYTES = 32 * 2**20
MAX_FILES = 20_000
MAX_ROWS = 500_000
_TABLES = (".csv", ".tsv")
_FORMATS = (
    "It reads bundles from `kernelpick export --format bundle`, AITER's tuned tables and Triton files, "
    "TunableOp's results, and vLLM's and SGLang's files under their own names"
)


@dataclass
class Survey:
    """`declined` has each file that was left out, with the reason. `ignored` counts those that are no CSV or JSON."""

    bundles: list[bundle.Bundle] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    declined: list[tuple[Path, str]] = field(default_factory=list)
    ignored: int = 0

    @property
    def rows(self) -> list[ImportedRow]:
        return [row for reading in self.readings for row in reading.rows]


def survey(paths: Sequence[Path], target: Target | None) -> Survey:
    """Reads all of it and writes nothing. `target` is for the files that do not name their device.

    A bad file in a folder is declined. One that the user named, or a bad bundle anywhere, raises `InputError`.
    """
    found, rows = Survey(), 0
    for path, named in _files(paths, found):
        data = b""
        try:
            data = _bytes(path)
            if bundle.is_bundle(data):
                found.bundles.append(bundle.read(data, str(path)))
                continue
            found.readings.append(_read(path, data, target, named))
        except InputError as error:
            if (named and not isinstance(error, Declined)) or bundle.is_bundle(data):
                raise
            found.declined.append((path, str(error)))
            continue
        if (rows := rows + sum(len(row.entries) for row in found.readings[-1].rows)) > MAX_ROWS:
            raise InputError(f"these files have over {MAX_ROWS} rows; import fewer at a time")
    if not (found.bundles or rows):
        reasons = [*_why_empty(found.readings), *(reason for _, reason in found.declined)]
        reasons = reasons or [f"{paths[0]} holds no CSV or JSON file"]
        more = [f"and {len(reasons) - 20} more"] if reasons[20:] else []
        raise InputError("\n  ".join(["there is nothing to import:", *reasons[:20], *more]))
    return found


def _why_empty(readings: Sequence[Reading]) -> Iterator[str]:
    for reading in readings:
        yield from (f"{reading.path}, {place}: {reason}" for place, reason in reading.rejected)
        if not reading.rejected:
            yield f"{reading.path} has no rows"


def _files(paths: Sequence[Path], found: Survey) -> list[tuple[Path, bool]]:
    """Each file, and whether the user named it. Hidden files are not looked at."""
    files = []
    for path in paths:
        for each in _walk(path, found) if os.path.isdir(path) else [path]:  # noqa: PTH112 - Path's can raise.
            files.append((each, each is path))
            if len(files) > MAX_FILES:
                raise InputError(f"{path} brings the files to over {MAX_FILES}; name a smaller folder")
    return files


def _walk(root: Path, found: Survey) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        found.declined.append((Path(error.filename), f"cannot read {error.filename}: {error.strerror}"))

    for folder, below, names in os.walk(root, onerror=unreadable):
        below[:] = sorted(name for name in below if not name.startswith("."))
        for link in filter(os.path.islink, (Path(folder, name) for name in below)):
            found.declined.append((link, f"{link} is a link to a folder, and is not followed. Name it to import it"))
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() not in (*_TABLES, ".json"):
                found.ignored += 1
            elif os.path.isfile(path):  # noqa: PTH113
                yield path
            else:  # Opening a pipe would wait for ever.
                found.declined.append((path, f"{path} is a broken link, or no ordinary file"))


def _bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(bundle.MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Name a file or a folder to import") from None


def _read(path: Path, data: bytes, target: Target | None, named: bool) -> Reading:
    unknown = f"{path} is in no format that import reads. {_FORMATS}"
    try:
        text = decode(data, path, MAX_BYTES)
    except InputError:
        if path.suffix.lower() in (*_TABLES, ".json", ".txt"):
            raise
        raise InputError(unknown) from None
    if not text.strip():
        raise InputError(f"{path} is empty")
    if nearest.recognises(path):
        return nearest.read(path, text, target, named)
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        if aiter_triton.recognises(path, text):
            return aiter_triton.read(path, text, target)
        raise InputError(unknown)
    if is_tunableop(text[: 2**16]):
        return tunableop.read(path, text, target)
    if path.suffix.lower() not in _TABLES and "tuned" not in path.name.lower() and "gfx" not in text[:4096].lower():
        raise InputError(unknown)
    return aiter_csv.read(path, text, target)
