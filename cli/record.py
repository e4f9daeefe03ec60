"""`kernelpick record`."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelpick.cli.common import Json, console, note, print_json, table
from kernelpick.core.errors import InputError, KernelpickError, show
from kernelpick.engines.launches import merging, startup

_FIELDS = ("name", "source", "launches")


def record(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program, and its arguments.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="A new folder for the recording.")],
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also store the contents of arguments of this name. May be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a Python program, and record its Triton launches for `tune` and `screen`. Exits as the program does."""
    if not shutil.which(command[0]):
        raise InputError(f"cannot run {show(command[0])}: there is no such program. Write it as in: -- python app.py")
    status = _run(command, merging.prepare(output, keep or ()), as_json)
    try:
        kernels = merging.merge(output)
    except OSError as error:
        raise KernelpickError(f"cannot write the recording in {output}: {error.strerror}") from None
    rows = [
        {name: kernel[name] for name in _FIELDS}
        | {"distinct": len(kernel["distinct"]), "left_alone": None if kernel["distinct"] else kernel["left_alone"]}
        for kernel in kernels
    ]
    if as_json:
        print_json({"output": str(output), "status": status, "kernels": rows})
    elif rows:
        _print_kernels(rows)
    if packages := dict.fromkeys(kernel["module"].partition(".")[0] for kernel in kernels if kernel["distinct"]):
        scripts = {Path(word).stem: word for word in command if word.endswith(".py")}
        modules = [word for package in packages for word in ("--module", scripts.get(package, package))]
        note(f"to tune them: {shlex.join(['kernelpick', 'tune', str(output), *modules])}")
    elif not rows:
        note(
            "no Triton launch was recorded. The program's Python must have kernelpick installed, and must not "
            "ignore PYTHONPATH. Kernels that torch.compile has traced are not seen"
        )
    raise typer.Exit(status)


def _run(command: Sequence[str], variables: Mapping[str, str], quiet: bool) -> int:
    path = os.pathsep.join(filter(None, [*startup.__path__, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **variables, "PYTHONPATH": path}
    try:
        child = subprocess.Popen(command, env=environment, stdout=sys.stderr.fileno() if quiet else None)
    except OSError as error:
        note(f"cannot run {command[0]}: {error.strerror}")
        return 126
    # A server is recorded until it is stopped. A terminal sends Ctrl-C to the program itself.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: child.send_signal(number))
    status = child.wait()
    return 128 - status if status < 0 else status


def _print_kernels(rows: Sequence[Mapping[str, Any]]) -> None:
    """On stderr, since stdout is the program's."""
    grid = table("kernel", "source", "launches>", "distinct>")
    for row in rows:
        grid.add_row(*(str(row[name]) for name in (*_FIELDS, "distinct")))
    console(stderr=True).print(grid)
    for row in rows:
        if row["left_alone"]:
            note(f"{row['name']}: left alone: {row['left_alone']}")
