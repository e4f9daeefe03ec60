"""`kernelpick report`."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Annotated

import typer

from kernelpick.cli.common import Db, Json, console, database, print_json, require, table
from kernelpick.core.coverage import Coverage, coverage
from kernelpick.core.lookup import is_own
from kernelpick.core.snapshot import shipped
from kernelpick.core.target import parse_target
from kernelpick.core.values import spell


def report(
    target: Annotated[str | None, typer.Option(help="Only the traffic that this target answers as its own.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many misses and unused winners to list for each target.")] = 20,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show how the live snapshot covers the reported traffic: the top misses, and winners never used."""
    only = parse_target(target) if target is not None else None
    require("store")
    from kernelpick.store import Store

    snapshot, usages, is_behind = shipped(), [], False
    if store := Store.if_present(database(db)):
        with store:
            snapshot, usages = store.live_snapshot(), store.usage()
            is_behind = store.compose().digest != snapshot.digest
    results = [r for r in coverage(snapshot, usages) if only is None or is_own(parse_target(r.target), only)]
    skipped = [f"{name}: {orphan}" for name, spec in sorted(snapshot.ops.items()) for orphan in snapshot.orphans(spec)]
    if as_json:
        targets = [
            asdict(replace(result, misses=result.misses[:top], unused=result.unused[:top]))
            | {"coverage": _share(result), "miss_count": len(result.misses), "unused_count": len(result.unused)}
            for result in results
        ]
        print_json(
            {"snapshot": snapshot.digest, "targets": targets, "skipped_winners": skipped, "unpublished": is_behind}
        )
        return
    print(f"snapshot {snapshot.digest[:12]}")
    if is_behind:
        print("The database holds results that are not live. Run `kernelpick snapshot publish`.")
    if not results:
        print("No traffic has been reported. Point engines at `kernelpick serve` with KERNELPICK_SOURCE.")
    for result in results:
        _print_target(result, top)
    if skipped:
        print(f"\n{len(skipped)} winners are skipped. Run `kernelpick revalidate`:", *skipped[:top], sep="\n  ")


def _share(result: Coverage) -> float:
    return result.covered / result.lookups if result.lookups else 1.0


def _print_target(result: Coverage, top: int) -> None:
    print(
        f"\n{result.target}: {_share(result):.1%} of {result.lookups:,} lookups are covered; {result.hits:,} were hits"
    )
    if result.misses:
        print(f"{len(result.misses):,} shapes are missed. Run `kernelpick tune --from-traffic` on that target")
        grid = table("calls>", "op", "shape", "why")
        for miss in result.misses[:top]:
            grid.add_row(f"{miss.calls:,}", miss.op, spell(miss.shape), miss.reason)
        console().print(grid)
    if result.unused:
        print(f"{len(result.unused):,} winners were never used")
        grid = table("op", "family", "tokens>", "variant")
        for unused in result.unused[:top]:
            grid.add_row(unused.op, spell(unused.family), f"{unused.low}-{unused.high}", unused.variant)
        console().print(grid)
