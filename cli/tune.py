"""`kernelpick tune`."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelpick.cli.common import Db, Devices, Json, Modules, console, database, note, print_json, require, table
from kernelpick.cli.progress import progress_bar
from kernelpick.core.errors import InputError
from kernelpick.core.values import spell

if TYPE_CHECKING:
    from kernelpick.tuner.campaign import Campaign
    from kernelpick.tuner.report import FamilyResult, TuneReport

CampaignFile = Annotated[
    str, typer.Argument(metavar="CAMPAIGN", help="A YAML file, or the name of a shipped campaign such as quickstart.")
]
Budget = Annotated[str | None, typer.Option(help="As in 90s or 5m, in place of the campaign's.")]


def read_campaign(file: str, budget: str | None) -> Campaign:
    from kernelpick.tuner.campaign import Campaign, parse_duration

    campaign = Campaign.from_file(file)
    try:
        return campaign if budget is None else campaign.model_copy(update={"budget": parse_duration(budget)})
    except InputError as error:
        raise InputError(f"--budget: {error}") from None


def tune(
    campaign_file: CampaignFile,
    budget: Budget = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the work ahead, and do none of it.")] = False,
    publish: Annotated[bool, typer.Option(help="Make the winners live.")] = True,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Try again what failed before, other than by a wrong result.")
    ] = False,
    devices: Devices = None,
    modules: Modules = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Search, check and time a campaign's candidates, and publish the winners. Run it again to resume."""
    require("tuner")
    from kernelpick.tuner.process import warm_up

    campaign = read_campaign(campaign_file, budget)
    try:
        warm_up()
        # These load while the workers' server imports torch.
        from kernelpick.store import migrate  # noqa: F401
        from kernelpick.tuner import preview, tuning

        gc.freeze()  # Or each full collection, and the exit, would walk all that was imported.
        if dry_run:
            work = preview.preview(campaign, database(db), modules or (), devices, retry_failed)
            (print_json if as_json else _print_preview)(work)
            return
        with progress_bar() as show:
            report = tuning.tune(
                campaign, database(db), modules=modules or (), devices=devices,
                publish=publish, retry_failed=retry_failed,
                progress=lambda now: show(now.fraction, f"{now.family}: {now.trials} trials"),
            )  # fmt: skip
    except KeyboardInterrupt:
        note("interrupted. What was measured is saved; the same command resumes")
        raise typer.Exit(1) from None
    if as_json:
        print_json(report.to_dict())
    else:
        _print_report(report)
    if report.problems:
        note("error: no winner for " + "; ".join(report.problems[:5]) + ("; ..." if len(report.problems) > 5 else ""))
        raise typer.Exit(1)


def _print_preview(work: dict[str, Any]) -> None:
    print(f"{work['campaign']} on {work['target']}: at most {work['budget_s']:g} s. Nothing was measured or written.")
    columns = ("tokens", "candidates", "measured", "failed", "new", "warm_starts")
    for family in work["families"]:
        sampled = any(size["sampled"] for size in family["sizes"])
        print(f"\n{family['label']}" + (" (a sample of a larger space)" if sampled else ""))
        grid = table(*(f"{column.replace('_', ' ')}>" for column in columns))
        for size in family["sizes"]:
            grid.add_row(*(str(size[column]) for column in columns))
        console().print(grid)
    print("\nThe search measures only the promising part of what is new.")


def _print_report(report: TuneReport) -> None:
    print(
        f"{report.campaign} on {report.target} ({spell(report.toolchain)}), "
        f"{report.timing} timing, {report.elapsed_s:.1f} s"
    )
    for family in report.families:
        _print_family(family)
    print(
        f"\nsnapshot {report.snapshot[:12]} is live"
        if report.snapshot
        else "\nnot published: run `kernelpick snapshot publish`"
    )


def _print_family(family: FamilyResult) -> None:
    print(f"\n{family.label}: {family.compiled} compiled, {family.trials} new trials")
    grid = table("tokens>", "winner", "time us>", "vs PyTorch>", "of floor>", "")
    for size in family.sizes:
        grid.add_row(
            str(size.tokens),
            f"{size.variant} {spell(size.config or {})}" if size.variant else "-",
            "" if size.latency_us is None else f"{size.latency_us:.2f}",
            "" if size.speedup is None else f"{size.speedup:.2f}x",
            "" if size.floor_share is None else f"{size.floor_share:.0%}",
            size.outcome + (", spills registers" if size.spills else ""),
        )
    console().print(grid)
    if len(family.ranges) > 1:
        print("ranges:", ", ".join(f"{r['low']}-{r['high']} {r['variant']}" for r in family.ranges))
    for cause, failure in family.failures.items():
        print(f"failed, {cause}: {failure['count']}, as in {failure['example']}")
