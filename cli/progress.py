"""Progress, on stderr."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from kernelpick.cli.common import console, note

_LOG_EVERY_S = 15


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Takes the fraction done and a line of text. A bar on a terminal; elsewhere, the line now and then."""
    from rich import progress as bars

    screen = console(stderr=True)
    columns = bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn()
    bar = bars.Progress(*columns, bars.TextColumn("{task.description}", markup=False), console=screen, transient=True)
    task = bar.add_task("starting", total=1)
    logged = time.monotonic()

    def show(fraction: float, line: str) -> None:
        nonlocal logged
        bar.update(task, completed=fraction, description=line)
        if not screen.is_terminal and time.monotonic() - logged > _LOG_EVERY_S:
            logged = time.monotonic()
            note(f"{fraction:4.0%} {line}")

    with bar if screen.is_terminal else contextlib.nullcontext():
        yield show
