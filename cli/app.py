"""The commands, and how their errors end. Each imports what is heavy only when it runs."""

from __future__ import annotations

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from kernelpick.cli import (
    accelerate,
    compare,
    doctor,
    lookups,
    overrides,
    plan,
    record,
    report,
    screen,
    serve,
    snapshots,
    transfer,
    tune,
)
from kernelpick.cli.common import Escaping, note, print_json
from kernelpick.core.errors import InputError, KernelpickError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for command in (
    doctor.doctor,
    lookups.ops,
    compare.compare,
    accelerate.accelerate,
    plan.plan,
    record.record,
    tune.tune,
    tune.revalidate,
    screen.screen,
    doctor.selftest,
    lookups.resolve,
    serve.serve,
    report.report,
    transfer.export,
):
    app.command()(command)
app.command("import")(transfer.import_files)
app.command("force")(overrides.force)
app.command("forbid")(overrides.forbid)
app.add_typer(snapshots.app, name="snapshot")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kernelpick {version('kernelpick')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Finds the fastest correct GPU kernel for each shape, remembers it, and tells inference engines."""


def main() -> None:
    """Exits 0 on success, 2 for bad input and 1 otherwise."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A user's name for a campaign may not fit the locale.
    sys.stdout, sys.stderr = (stream and Escaping(stream) for stream in (sys.stdout, sys.stderr))
    try:
        app(prog_name="kernelpick")
    except SystemExit as ended:
        # Typer exits while it handles a usage error, whose class depends on its version.
        if "--json" in sys.argv and (usage_error := getattr(ended.__context__, "format_message", None)):
            print_json({"error": usage_error()})
        raise
    except KernelpickError as error:
        note(f"error: {error}")
        if "--json" in sys.argv:
            print_json({"error": str(error)})
        sys.exit(2 if isinstance(error, InputError) else 1)
