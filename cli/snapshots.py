"""`kernelpick snapshot` and `kernelpick export`."""

from __future__ import annotations

import enum
import os
from pathlib import Path
from typing import Annotated

import typer

from kernelpick.cli.common import Db, Json, database, live_snapshot, print_json, require, write_file
from kernelpick.core.errors import InputError

app = typer.Typer(help="Work with snapshots.", no_args_is_help=True, rich_markup_mode=None)


class Format(enum.StrEnum):
    SNAPSHOT = "snapshot"


@app.command()
def publish(db: Db = None, as_json: Json = False) -> None:
    """Make the database's winners live, as after `tune --no-publish` or an upgrade."""
    require("store")
    from kernelpick.store import Store

    with Store(database(db)) as store:
        digest = store.publish("published by hand").digest
    if as_json:
        print_json({"snapshot": digest})
    else:
        print(f"snapshot {digest} is live")


def export(
    kind: Annotated[Format, typer.Option("--format", help="snapshot: a file for Resolver(path).")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The file to write.")],
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write the live snapshot to a file."""
    db_file = os.path.expanduser(database(db).removeprefix("sqlite:///"))  # noqa: PTH111 - Path's can raise.
    if os.path.realpath(output) == os.path.realpath(db_file):
        raise InputError(f"{output} is the database itself; name another file with -o")
    snapshot = live_snapshot(db)
    write_file(output, snapshot.to_json())
    if as_json:
        print_json({"format": kind.value, "path": str(output), "snapshot": snapshot.digest})
    else:
        print(f"wrote snapshot {snapshot.digest[:12]} to {output}")
