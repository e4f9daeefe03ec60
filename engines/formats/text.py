"""Text files and CSV tables, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import functools
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelpick.core.errors import InputError, show
from kernelpick.core.text import decode

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50
MAX_COLUMNS = 1024


def read_text(path: Path, max_bytes: int) -> str:
    """The file's text, without a byte-order mark and with every line ended by a line feed alone."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return decode(data, path, max_bytes)


@dataclass(frozen=True)
class CsvRow:
    """`cells` are stripped, and keyed by `column_key`.

    Attributes:
        missing: How many cells the row is short of its header. They are the last ones, and read as empty.
        surplus: What stands beyond the header or under no heading, empty cells and the row's number apart.
    """

    line: int
    cells: dict[str, str]
    missing: int = 0
    surplus: tuple[str, ...] = ()


@dataclass(frozen=True)
class Table:
    """`columns` maps each `column_key` to the heading as it is written, in the file's order."""

    columns: dict[str, str]
    rows: list[CsvRow]


def column_key(heading: str) -> str:
    """One spelling for `cu_num`, `CU_NUM` and ` Cu Num`."""
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def split_rows(text: str, separator: str, origin: str, skip: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Each row after the first `skip` lines, with its line's number. Blank rows and `#` comments are left out."""
    lines = io.StringIO(text)
    for _ in range(skip):
        lines.readline()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = skip + 1
    try:
        for raw in reader:
            if skip + reader.line_num > start and any(separator in cell and "\n" in cell for cell in raw):
                raise InputError(f"{origin}, line {start}: a quotation mark is not closed on its line; remove it")
            cells = [cell.strip() for cell in raw]
            if any(cells) and not cells[0].startswith("#"):
                yield start, cells
            start = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{origin}, line {start}: bad CSV ({error})") from None


def read_table(text: str, origin: str, known: Iterable[str], least: int = 3) -> Table:
    """The table whose header is the first line that names `least` of the `known` columns.

    Whatever stands above that line is a title. A header that comes again, as in files joined end to end, is skipped.
    """
    names = sorted(set(known))
    wanted = {_squeezed(column_key(name)): column_key(name) for name in names}

    @functools.cache
    def key_of(heading: str) -> str:
        key = column_key(heading)
        return key if key in map(column_key, names) else wanted.get(_squeezed(key), key)

    for skip, line in enumerate(text.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES]):
        for separator in SEPARATORS:
            keys = {_squeezed(column_key(cell.strip().strip('"'))) for cell in line.split(separator, MAX_COLUMNS)}
            if len(wanted.keys() & keys) >= least and not line.lstrip().startswith("#"):
                return _table(split_rows(text, separator, origin, skip), origin, key_of)
    raise InputError(
        f"{origin} has no header in its first {MAX_TITLE_LINES} lines: none names {least} known columns, such as "
        f"{', '.join(names[:8])}, parted by commas, semicolons, tabs or bars"
    )


def _squeezed(key: str) -> str:
    """So that `Kernel Name` is `kernelName`. A leading underscore stays, as AITER has both `tag` and `_tag`."""
    return key[:1] + key[1:].replace("_", "")


def _table(lines: Iterator[tuple[int, list[str]]], origin: str, key_of: Callable[[str], str]) -> Table:
    first, headings = next(lines)
    if len(headings) > MAX_COLUMNS:
        raise InputError(f"{origin} has over {MAX_COLUMNS} columns")
    keys = list(map(key_of, headings))
    while not keys[-1]:
        keys.pop()
    if twice := [key for key in keys if key and keys.count(key) > 1]:
        raise InputError(f"{origin}, line {first}: the column {show(twice[0])} comes twice; keep one")
    unnamed = [place for place, key in enumerate(keys) if not key]
    named = sorted(filter(None, keys))
    rows = []
    for line, cells in lines:
        if key_of(next(filter(None, cells))) in named and len(again := list(filter(None, cells))) >= 2:
            if list(map(key_of, cells[: len(keys)])) == keys:
                continue
            if sum(key_of(cell) in named for cell in again) * 2 > len(again):
                raise InputError(f"{origin}, line {line}: a second header, with other columns. Keep one table a file")
        missing = max(len(keys) - len(cells), 0)
        cells += [""] * missing
        if not keys[0] and cells[0].isdigit():  # pandas and R number the rows, under no heading.
            cells[0] = ""
        surplus = tuple(filter(None, [cells[place] for place in unnamed] + cells[len(keys) :]))
        rows.append(CsvRow(line, {key: cell for key, cell in zip(keys, cells, strict=False) if key}, missing, surplus))
    return Table({key: heading for key, heading in zip(keys, headings, strict=False) if key}, rows)
