"""`kernelpick report`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelpick.cli.common import (
    Channel,
    Db,
    Json,
    console,
    database,
    note,
    print_json,
    refuse_the_database,
    require,
    table,
    without_database,
    write_file,
)
from kernelpick.cli.snapshots import existing_store
from kernelpick.core.errors import InputError, unknown
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.lookup.choose import is_own
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import spell

if TYPE_CHECKING:
    from kernelpick.core.usage.coverage import Coverage


def report(
    target: Annotated[str | None, typer.Option(help="Only the traffic that this target answers as its own.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many misses and unused winners to list for each target.")] = 20,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a campaign's result as one page.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a campaign's result as tables.")] = False,
    campaign: Annotated[
        str | None, typer.Option(help="With those two: its name or run. By default the latest.")
    ] = None,
    channel: Channel = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show the traffic's coverage, or a campaign's result. The result is written with --html or --markdown."""
    if html or markdown:
        if target:
            raise InputError("--target is for the traffic; choose a campaign's run with --campaign")
        _report_campaign(campaign, html, markdown, db, as_json)
        return
    if campaign is not None:
        raise InputError("--campaign goes with --html FILE or --markdown")
    only = parse_target(target) if target is not None else None
    require("store")
    from kernelpick.core.usage.coverage import coverage
    from kernelpick.store import Store

    snapshot, usages, is_behind = shipped(), [], False
    if store := Store.if_present(database(db), channel):
        with store:
            snapshot, usages = store.live_snapshot(), store.usage(channel=store.channel)
            is_behind = store.compose().digest != snapshot.digest
    else:
        without_database(None, channel, "there is only the shipped snapshot")
    results = [r for r in coverage(snapshot, usages) if only is None or is_own(parse_target(r.target), only)]
    skipped = [f"{name}: {orphan}" for name, spec in sorted(snapshot.ops.items()) for orphan in snapshot.orphans(spec)]
    if as_json:
        targets = [
            asdict(replace(result, misses=result.misses[:top], unused=result.unused[:top]))
            | {"coverage": result.share, "miss_count": len(result.misses), "unused_count": len(result.unused)}
            for result in results
        ]
        print_json(
            {"snapshot": snapshot.digest, "targets": targets, "skipped_winners": skipped, "unpublished": is_behind}
        )
        return
    print(f"snapshot {snapshot.digest[:12]}")
    if is_behind:
        print("The database holds results that are not live. `kernelpick snapshot pending` shows them,")
        print("and `kernelpick snapshot publish` makes them live.")
    if not results:
        print("No traffic has been reported. Point engines at `kernelpick serve` with KERNELPICK_SOURCE.")
    for result in results:
        _print_target(result, top, snapshot.ops)
    if skipped:
        print(f"\n{len(skipped)} winners are skipped. Run `kernelpick revalidate`:", *skipped[:top], sep="\n  ")


def _report_campaign(name: str | None, html: Path | None, markdown: bool, db: str | None, as_json: bool) -> None:
    if html:
        refuse_the_database(html, db)
    with existing_store(db) as store:
        from kernelpick.service.dashboard import campaign

        progress = store.progress(name)
        if progress is None and name and name.isascii() and name.isdigit():
            progress = store.progress(int(name[:18]))
        if progress is None:
            names = dict.fromkeys(run["name"] for run in store.campaigns())
            raise InputError(
                unknown("campaign", name, names) if names else "no campaign has run; see `kernelpick tune`"
            )
        if html:
            write_file(html, campaign.html_report(store, progress))
    tables = campaign.markdown_report(progress) if markdown else None
    if as_json:
        print_json({"campaign": progress.name, "run": progress.id, "html": html and str(html), "markdown": tables})
    elif tables:
        print(tables.rstrip())
    if html and not as_json:
        note(f"wrote the result of {progress.name} to {html}")


def _print_target(result: Coverage, top: int, ops: Mapping[str, OpSpec]) -> None:
    print(f"\n{result.target}: {result.percent} of {result.lookups:,} lookups are covered; {result.hits:,} were hits")
    if misses := result.missed_shapes:
        advice = "Run `kernelpick tune --from-traffic` on that target"
        if all(miss.op in ops and not ops[miss.op].tunes for miss in misses):
            advice = "Tune them in their engine, then run `kernelpick import`"
        print(f"missed shapes: {len(misses):,}. {advice}")
        grid = table("calls>", "op", "shape", "why")
        for miss in misses[:top]:
            grid.add_row(f"{miss.calls:,}", miss.op, spell(miss.shape), miss.reason)
        console().print(grid)
    if result.unused:
        print(f"winners that were never used: {len(result.unused):,}")
        grid = table("op", "family", "tokens>", "variant")
        for unused in result.unused[:top]:
            grid.add_row(unused.op, spell(unused.family), f"{unused.low}-{unused.high}", unused.variant)
        console().print(grid)
