"""Printing what the tuner found."""

from __future__ import annotations

from typing import TYPE_CHECKING

import typer

from kernelpick.cli.common import console, note, table
from kernelpick.core.values import spell

if TYPE_CHECKING:
    from kernelpick.tuner.report import FamilyResult, TuneReport


def exit_on_problems(report: TuneReport | None) -> None:
    if report and (problems := report.problems):
        note("error: no winner for " + "; ".join(problems[:5]) + ("; ..." if len(problems) > 5 else ""))
        raise typer.Exit(1)


def print_report(report: TuneReport) -> None:
    print(
        f"{report.campaign} on {report.target} ({spell(report.toolchain)}), "
        f"{report.timing} timing, {report.elapsed_s:.1f} s"
    )
    for family in report.families:
        _print_family(family, several=", " in report.target)
    print(
        f"\nsnapshot {report.snapshot[:12]} is live"
        if report.snapshot
        else "\nnot published: run `kernelpick snapshot publish`"
    )


def _print_family(family: FamilyResult, several: bool) -> None:
    where = f" on {family.target}" if several else ""
    print(f"\n{family.label}{where}: {family.compiled} compiled, {family.trials} new trials")
    grid = table("tokens>", "winner", "time us>", f"vs {family.baseline}>", "of floor>", "")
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
    if family.checked_against == "default":
        print("checked against the default config's output, not a reference: a fault that they share would pass")
    if len(family.ranges) > 1:
        print("ranges:", ", ".join(f"{r['low']}-{r['high']} {r['variant']}" for r in family.ranges))
    for cause, failure in family.failures.items():
        print(f"failed, {cause}: {failure['count']}, as in {failure['example']}")
