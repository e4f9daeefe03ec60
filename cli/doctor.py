"""`kernelpick doctor` and `kernelpick selftest`."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelpick.cli import diagnosis
from kernelpick.cli.common import Devices, Json, Modules, console, print_json, require, table, write_file
from kernelpick.cli.progress import progress_bar
from kernelpick.core.errors import InputError
from kernelpick.core.text import plural
from kernelpick.core.values import spell


def _machine_report() -> dict[str, Any]:
    facts = diagnosis.gather()
    return asdict(facts) | {"problems": [asdict(problem) for problem in diagnosis.diagnose(facts)]}


def doctor(as_json: Json = False) -> None:
    """Show the devices and the toolchain, and what to fix. Exits 1 on a fault that stops tuning."""
    report = _machine_report()
    if as_json:
        print_json(report)
    else:
        for name in ("kernelpick", "python", "torch", "triton", "cuda", "rocm"):
            print(f"{name:<12}{report[name] or '-'}")
        for gpu in report["devices"]:
            print(
                f"GPU {gpu['index']:<8}target {gpu['target']}: {gpu['name'] or 'unnamed'}, {gpu['arch']}, "
                f"{gpu['units']} compute units, {gpu['memory_bytes'] / 2**30:.0f} GiB, "
                f"{gpu['cache_bytes'] >> 20} MiB last-level cache"
            )
        for problem in report["problems"]:
            print(f"\n{'fault' if problem['fault'] else 'note'}: {problem['problem']}\n  {problem['fix']}")
        if not report["problems"]:
            print("\nnothing to fix")
    if any(problem["fault"] for problem in report["problems"]):
        raise typer.Exit(1)


def selftest(
    output: Annotated[Path, typer.Option("-o", "--output", help="The report to write.")] = Path(
        "kernelpick-selftest.json"
    ),
    samples: Annotated[
        int, typer.Option(min=1, help="Configs to draw for each variant and shape, besides defaults.")
    ] = 2,
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, help="The most seconds for one check. AITER's first calls may need more.")
    ] = 120,
    only: Annotated[
        str, typer.Option(help="Only the ops whose names start so, as in aiter. * stands for any text.")
    ] = "",
    devices: Devices = None,
    modules: Modules = None,
    as_json: Json = False,
) -> None:
    """Check every op's variants against its reference. It runs on each chosen device, and writes a report.

    With AITER on an AMD GPU, it also tunes one small shape, exports it and verifies the row.
    """
    require("tuner")
    from kernelpick.engines.aiter.rehearsal import OP, rehearse
    from kernelpick.tuner.workflows import selftest as checker

    if output.is_dir() or not output.absolute().parent.is_dir():
        raise InputError(f"cannot write {output}: name a file in an existing folder with -o")
    with progress_bar() as show:
        report = checker.selftest(
            modules or (), devices, samples, lambda n, of: show(n / of, f"{n} of {of} checked"), timeout, only,
            rehearse if fnmatchcase(OP, f"{only}*") else lambda fleet: {},
        )  # fmt: skip
    loop = report.get("aiter", {})
    report["passed"] &= not loop.get("problems")
    report["machine"] = _machine_report()
    write_file(output, json.dumps(report, indent=1) + "\n")
    if as_json:
        print_json(report)
    else:
        grid = table("op", "variant", "checks")
        for op, variant in sorted({(check["op"], check["variant"]) for check in report["checks"]}):
            own = [check for check in report["checks"] if (check["op"], check["variant"]) == (op, variant)]
            counts = ", ".join(f"{count} {status}" for status, count in Counter(c["status"] for c in own).items())
            grid.add_row(op, variant, f"skipped: {own[0]['detail']}" if own[0]["status"] == "skipped" else counts)
        console().print(grid)
        for check in report["checks"]:
            if check["status"] not in checker.PASSING:
                print(
                    f"{check['status']}: {check['variant']}({spell(check['config'])}) "
                    f"at {spell(check['shape'])}: {check['detail']}"
                )
        if loop:
            print(
                f"AITER: tuned {loop['shape']}, and its own lookup picks our row at {plural(loop['verified'], 'size')}"
            )
            print("".join(f"problem: {problem}\n" for problem in loop["problems"]), end="")
        print(f"\n{'passed' if report['passed'] else 'FAILED'} on {report['target']}; the report is in {output}")
    if not report["passed"]:
        raise typer.Exit(1)
