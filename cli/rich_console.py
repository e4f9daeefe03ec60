"""Rich's console, for text that users and their files supply."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment

from kernelpick.core.text import printable


class PlainConsole(Console):
    """Neither markup nor control characters are obeyed. Into a pipe, lines are not wrapped."""

    def __init__(self, stream: Any) -> None:
        super().__init__(file=getattr(stream, "unescaped", stream), markup=False, highlight=False, emoji=False)
        if not self.is_terminal:
            self.width = 240

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=printable(segment.text))
