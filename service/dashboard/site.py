"""What every page has: its query, and the header around it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernelpick.core.errors import InputError, show
from kernelpick.service.dashboard.rendering import render
from kernelpick.service.live import Live

Query = Mapping[str, str]


class NotFound(InputError):
    pass


def number_in(query: Query, name: str, default: int | None = None) -> int:
    if not (text := query.get(name, "")) and default is not None:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InputError(f"{name} must be a whole number, got {show(text)}")
    return int(text)


def render_page(live: Live, channel: str, page: str, /, **context: Any) -> str:
    """`up` in the context says whether the database has answered this page."""
    digests = {name: answers.snapshot.digest for name, answers in live.channels.items()}
    digest = digests.get(channel, live.answers.snapshot.digest)
    frame = {"channel": channel, "channels": list(digests), "digests": digests, "digest": digest, "up": True}
    return render(f"{page}.html", page=page, **frame | context)
