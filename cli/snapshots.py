"""`kernelpick snapshot`."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Annotated

import typer

from kernelpick.cli.common import Db, Json, console, database, note, print_json, require, table
from kernelpick.core.errors import InputError
from kernelpick.core.settings import Settings

if TYPE_CHECKING:
    from kernelpick.core.lookup.diff import Diff
    from kernelpick.core.snapshot.document import Snapshot
    from kernelpick.store import Store

app = typer.Typer(help="Work with snapshots.", no_args_is_help=True, rich_markup_mode=None)


def existing_store(db: str | None) -> Store:
    """For commands that have nothing to do in a new database, where a mistyped path would make one."""
    require("store")
    from kernelpick.store import Store

    if store := Store.if_present(database(db)):
        return store
    raise InputError(f"there is no database at {database(db)}. Tune or import first, or name another with --db")


@app.command("list")
def list_snapshots(db: Db = None, as_json: Json = False) -> None:
    """List what has been live, from the shipped snapshot on."""
    require("store")
    from kernelpick.store import Store, history

    if store := Store.if_present(database(db)):
        with store:
            entries = store.history()
    else:
        entries = history.unpublished()
        if db or Settings.from_environment().db:
            note("that database does not exist yet; there is only the shipped snapshot")
    if as_json:
        listed = [
            {"digest": e.digest, "kind": e.kind, "reason": e.reason, "published_at": e.published_at}
            | {"live": e is entries[-1]}
            for e in entries
        ]
        print_json({"live": entries[-1].digest, "snapshots": listed})
        return
    grid = table("snapshot", "since", "kind", "reason", "")
    for entry in entries:
        live = "live" if entry is entries[-1] else ""
        grid.add_row(entry.digest[:12], entry.published_at or "", entry.kind, entry.reason, live)
    console().print(grid)


@app.command()
def diff(
    old: Annotated[str | None, typer.Argument(help="A digest's start. By default the previous snapshot.")] = None,
    new: Annotated[str | None, typer.Argument(help="A digest's start. By default the live snapshot.")] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show each range of tokens that changed, with its gain."""
    with existing_store(db) as store:
        from kernelpick.core.lookup.diff import diff as compare
        from kernelpick.store import history

        entries = store.history()
        # The entry before the live one, so that after a rollback this shows what the rollback changed.
        first = entries[-2:][0] if old is None else history.find(entries, old)
        second = entries[-1] if new is None else history.find(entries, new)
        result = compare(_load(store, first.digest), _load(store, second.digest), store.trials, store.results)
    if as_json:
        print_json(result.to_dict())
    else:
        _print_diff(result)


def _load(store: Store, digest: str) -> Snapshot:
    if snapshot := store.snapshot(digest):
        return snapshot
    raise InputError(f"{store.name} has lost snapshot {digest[:12]}. Give another's digest")


def _print_diff(result: Diff) -> None:
    from kernelpick.core.lookup.diff import describe

    screen = console()
    screen.print(f"{result.old[:12]} -> {result.new[:12]}" + ("" if result.changes or result.notes else ": no change"))
    for subject, changes in itertools.groupby(result.changes, key=lambda change: change.subject):
        grid = table("tokens>", "old", "new", "gain")
        for change in changes:
            gains = [f"{g.speedup:.2f}x at {g.tokens} ({g.old_us:.2f} -> {g.new_us:.2f} us)" for g in change.gains]
            span = str(change.low) if change.low == change.high else f"{change.low} to {change.high}"
            grid.add_row(
                span, str(change.old or "none"), str(change.new or "none"), "\n".join(gains) or "not both timed"
            )
        screen.print(f"\n{describe(subject)}")
        screen.print(grid)
    if result.notes:
        screen.print("\n" + "\n".join(result.notes))


@app.command()
def publish(db: Db = None, as_json: Json = False) -> None:
    """Make the database's winners live. Use it after `tune --no-publish` or an upgrade."""
    require("store")
    from kernelpick.store import Store

    with Store(database(db)) as store:
        digest = store.publish("published by hand").digest
    if as_json:
        print_json({"snapshot": digest})
    else:
        print(f"snapshot {digest} is live")


@app.command()
def rollback(
    digest: Annotated[str | None, typer.Argument(help="A digest's start. By default the previous snapshot.")] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Make an earlier snapshot live again. The winners that it replaces stay out of later snapshots."""
    with existing_store(db) as store:
        was, now = store.rollback(digest)
    if as_json:
        print_json({"snapshot": now.digest, "replaced": None if was == now else was.digest})
    elif was == now:
        print(f"snapshot {now.digest} is live already")
    else:
        print(f"snapshot {now.digest} is live. To undo this: kernelpick snapshot rollback {was.digest[:12]}")
