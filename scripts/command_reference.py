"""Writes `docs/commands.md` from the commands' own help: `python scripts/command_reference.py`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import typer

from kernelpick.cli.app import CommandsByJob, app

PAGE = Path(__file__).resolve().parent.parent / "docs" / "commands.md"
OPENING = """<!-- Written by scripts/command_reference.py. Edit the commands' help, and run that. -->
# Commands

`kernelpick COMMAND --help` explains each argument and option. The exit status is 0 on success, 2 for bad input and 1
otherwise."""


def reference() -> str:
    root = typer.main.get_command(app)
    assert isinstance(root, CommandsByJob)
    parts = [OPENING]
    for job, commands in root.jobs().items():
        parts += [f"## {job}", "\n".join(entries(commands))]
    return "\n\n".join(parts) + "\n"


def entries(commands: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, command in commands.items():
        if hasattr(command, "commands"):
            yield from entries(command.commands, f"{prefix}{name} ")
            continue
        in_usage = [p for p in command.params if p.required or p.param_type_name == "argument"]
        # Whatever follows a bare `--` is another program's.
        usage = " ".join([prefix + name, *sorted(map(spelling, in_usage), key=lambda text: text.startswith("-- "))])
        summary = " ".join(inspect.cleandoc(command.help).partition("\n\n")[0].split())
        options = " ".join(spelling(p) for p in command.params if p not in in_usage)
        yield f"- **`{usage}`**: {summary}<br>\n  `{options}`"


def spelling(parameter: Any) -> str:
    """An option is shown with its default where it has one, and a switch as the form that changes something."""
    value = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return str(value if parameter.required or value.startswith("[") else f"[{value}]")
    flag = str(min(parameter.opts, key=len))
    if parameter.is_flag:
        return str(parameter.secondary_opts[0]) if parameter.default else flag
    if parameter.required:
        return f"{flag} {parameter.metavar or max(parameter.opts, key=len).lstrip('-').upper()}"
    return f"{flag}={parameter.default}" if parameter.default and flag.startswith("--") else flag


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
