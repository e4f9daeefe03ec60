"""`kernelpick export` and `kernelpick import`."""

from __future__ import annotations

import enum
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelpick.cli.common import Db, Json, database, live_snapshot, note, print_json, require, write_file
from kernelpick.cli.snapshots import existing_store
from kernelpick.core.errors import InputError

if TYPE_CHECKING:
    from kernelpick.store.bundle import Bundle


class Format(enum.StrEnum):
    SNAPSHOT = "snapshot"
    BUNDLE = "bundle"


def export(
    kind: Annotated[
        Format,
        typer.Option("--format", help="snapshot: the live one, for Resolver(path). bundle: all results, for import."),
    ],
    output: Annotated[Path, typer.Option("-o", "--output", help="The file to write.")],
    no_trials: Annotated[bool, typer.Option("--no-trials", help="Leave trials and builds out of a bundle.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write the live snapshot, or the database's results, to a file."""
    db_file = os.path.expanduser(database(db).removeprefix("sqlite:///"))  # noqa: PTH111 - Path's can raise.
    if os.path.realpath(output) == os.path.realpath(db_file):
        raise InputError(f"{output} is the database itself; name another file with -o")
    details: dict[str, object]
    if kind is Format.BUNDLE:
        with existing_store(db) as store:
            text, counts = store.export_bundle(with_trials=not no_trials)
        details, what = {"records": counts}, ", ".join(f"{count} {name}" for name, count in counts.items())
    else:
        snapshot = live_snapshot(db)
        text, details, what = snapshot.to_json(), {"snapshot": snapshot.digest}, f"snapshot {snapshot.digest[:12]}"
    write_file(output, text)
    if as_json:
        print_json({"format": kind.value, "path": str(output), **details})
    else:
        print(f"wrote {what} to {output}")


def import_files(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Bundles.", show_default=False)],
    no_publish: Annotated[bool, typer.Option("--no-publish", help="Leave the live snapshot as it is.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Add results from files to the database, and publish. If one file is refused, nothing is added."""
    require("store")
    from kernelpick.store import Store

    bundles = [_read(path) for path in paths]
    reason = f"import of {paths[0].name}" + (f" and {len(paths) - 1} more" if paths[1:] else "")
    with Store(database(db)) as store:
        report = store.import_bundles(bundles, None if no_publish else reason)
    if as_json:
        print_json(report.to_dict())
        return
    for conflict in report.conflicts:
        note(f"two promotions for {conflict}")
    print(", ".join(f"{count} {outcome}" for outcome, count in report.totals.items()))
    print(f"snapshot {report.snapshot} is live" if report.snapshot else "`kernelpick snapshot publish` makes them live")


def _read(path: Path) -> Bundle:
    """A file's format is told by its content, whatever its name."""
    from kernelpick.store import bundle

    try:
        with path.open("rb") as file:
            data = file.read(bundle.MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Name a file to import") from None
    if bundle.is_bundle(data):
        return bundle.read(data, str(path))
    raise InputError(f"{path} is in no format that import reads. Give a file from `kernelpick export --format bundle`")
