"""Whole tables for the AITER that is installed. Its variables name a file in place of all its own, not beside them."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kernelpick.core.hardware.target import Target
from kernelpick.core.lookup.answers import serves
from kernelpick.core.snapshot.imported.rows import ImportedRow, by_slot, standing
from kernelpick.core.snapshot.winners import Promotion
from kernelpick.core.text import plural
from kernelpick.engines.aiter import csv_rows, installed
from kernelpick.engines.aiter.placement import SUFFIX, Placed, place, row_of
from kernelpick.engines.aiter.tables import LAYOUTS
from kernelpick.engines.formats.text import read_text

SETTINGS = "settings.sh"
_HEADING = "# Written by kernelpick. Source it before the engine starts.\n"
_MAX_BYTES = 2**28


def tables_in(files: Iterable[str]) -> dict[str, str]:
    """The file's name for each of those tables that AITER has a variable for."""
    names = {table: f"{LAYOUTS[table].file}.csv" for table in installed.VARIABLES}
    return {table: name for table, name in names.items() if name in files}


def variables_for(files: Iterable[str], folder: Path) -> dict[str, str]:
    return {installed.VARIABLES[table]: str(folder.absolute() / name) for table, name in tables_in(files).items()}


def settings(variables: Mapping[str, str]) -> str:
    return _HEADING + "".join(f"export {name}={shlex.quote(path)}\n" for name, path in variables.items())


def without_exports(variables: Mapping[str, str]) -> dict[str, str]:
    """AITER's variables, less those that an export set. Its rows would outlive a rollback."""

    def is_export(path: str) -> bool:
        script = Path(path).parent / SETTINGS
        return script.is_file() and script.read_bytes().startswith(_HEADING.encode())

    names = installed.VARIABLES.values()
    return {name: path for name, path in variables.items() if name in names and not is_export(path)}


def imported_in(files: Mapping[str, str], chosen: Sequence[Promotion]) -> list[ImportedRow]:
    """The rows of an export's tables that are not there for a winner."""
    spans: dict[object, list[range]] = {}
    for promotion in chosen:
        for winner in promotion.winners:
            row = row_of(promotion.subject, 1, winner.candidate)
            key = row.op, row.family, row.target, row.entries[0][1]
            spans.setdefault(key, []).append(range(winner.low, winner.high + 1))
    return [
        row
        for name in tables_in(files).values()
        for row in csv_rows.read(Path(name), files[name], None).rows
        for tokens, config in row.entries
        if not any(tokens in span for span in spans.get((row.op, row.family, row.target, config), ()))
    ]


def merge(
    chosen: Sequence[Promotion],
    imported: Sequence[ImportedRow],
    variables: Mapping[str, str],
    target: Target | None = None,
    can_run: Callable[[ImportedRow], bool] = lambda row: True,
) -> Placed:
    """The winners, over the imported rows, over those that AITER reads under `variables`."""
    tables = {promotion.subject.op.removesuffix(SUFFIX) for promotion in chosen} | {row.op for row in imported}
    theirs, notes = list[ImportedRow](), []
    for table in sorted(tables):
        for path in installed.table_files(table, variables):
            # The name tells the table, and the user's file may have any.
            named = path if LAYOUTS[table].file in path.name else path.with_name(f"{LAYOUTS[table].file}.csv")
            reading = csv_rows.read(named, read_text(path, _MAX_BYTES), None)
            theirs += (row for row in reading.rows if not target or serves(row.target, target))
            if lost := [(where, why) for where, why in reading.rejected if "never picked" not in why]:
                count = plural(len(lost), "row is", "rows are")
                notes.append(f"{path}: {count} left out, as in {': '.join(lost[0])}")
    known = {slot: standing(rivals) for slot, rivals in by_slot(theirs).items()}
    # A generation marks the rows that AITER was not built with.
    new = (row for row in imported if row.slot not in known or known[row.slot].entries != row.entries)
    known |= {row.slot: replace(row, generation=1) for row in new}
    placed = place(chosen, known.values(), installed.release_of, can_run)
    placed.notes += notes
    return placed
