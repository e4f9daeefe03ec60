"""`kernelpick tune`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from kernelpick.cli.common import Db, Devices, Json, Modules, console, database, note, print_json, require, table
from kernelpick.core.errors import InputError
from kernelpick.core.values import spell

if TYPE_CHECKING:
    from kernelpick.tuner.report import FamilyResult, TuneReport
    from kernelpick.tuner.tuning import Progress

CampaignFile = Annotated[
    str, typer.Argument(metavar="CAMPAIGN", help="A YAML file, or the name of a shipped campaign such as quickstart.")
]
_LOG_EVERY_S = 15


def tune(
    campaign_file: CampaignFile,
    budget: Annotated[str | None, typer.Option(help="As in 90s or 5m, in place of the campaign's.")] = None,
    publish: Annotated[bool, typer.Option(help="Make the winners live.")] = True,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Try again what failed before, other than by a wrong result.")
    ] = False,
    devices: Devices = None,
    modules: Modules = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Search, check and time a campaign's candidates, then promote and publish the winners. Run it again to resume."""
    require("tuner")
    from kernelpick.tuner.campaign import Campaign, parse_duration
    from kernelpick.tuner.process import warm_up

    campaign = Campaign.from_file(campaign_file)
    if budget is not None:
        try:
            campaign = campaign.model_copy(update={"budget": parse_duration(budget)})
        except InputError as error:
            raise InputError(f"--budget: {error}") from None
    try:
        warm_up()
        from kernelpick.tuner import tuning

        with _progress_bar() as progress:
            report = tuning.tune(
                campaign, database(db), modules=modules or (), devices=devices, publish=publish,
                retry_failed=retry_failed, progress=progress,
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


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[Progress], None]]:
    """A bar on a terminal; elsewhere, a line now and then."""
    from rich import progress as bars

    screen = console(stderr=True)
    text = bars.TextColumn("{task.description}", markup=False)
    bar = bars.Progress(
        bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn(), text, console=screen, transient=True
    )
    task = bar.add_task("starting", total=1)
    logged = time.monotonic()

    def show(state: Progress) -> None:
        nonlocal logged
        line = f"{state.family}: {state.trials} trials, {state.failures} failed"
        bar.update(task, completed=state.fraction, description=line)
        if not screen.is_terminal and time.monotonic() - logged > _LOG_EVERY_S:
            logged = time.monotonic()
            note(f"{state.fraction:4.0%} {line}")

    with bar if screen.is_terminal else contextlib.nullcontext():
        yield show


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
            size.outcome,
        )
    console().print(grid)
    if len(family.ranges) > 1:
        print("ranges:", ", ".join(f"{r['low']}-{r['high']} {r['variant']}" for r in family.ranges))
    for cause, failure in family.failures.items():
        print(f"failed, {cause}: {failure['count']}, as in {failure['example']}")
