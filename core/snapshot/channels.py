"""Channels: named lines of snapshots. Each is `stable` with its own changes laid over it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from kernelpick.core.errors import InputError, show, unknown

STABLE = "stable"
# In an answer, the channel that it is of. A server from before channels sends none.
HEADER = "Kernelpick-Channel"
# A server holds each one's snapshot in memory.
MAX_CHANNELS = 32
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")


class UnknownChannelError(InputError):
    """No channel has this name."""


def parse_channel(name: object) -> str:
    """None and the empty name stand for `stable`."""
    if name in (None, ""):
        return STABLE
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(f"bad channel {show(name)}. Use up to 63 lower-case letters, digits, . _ and -, as in canary")
    return name


def unknown_channel(name: str, known: Iterable[str]) -> UnknownChannelError:
    fix = "`kernelpick snapshot start NAME` makes a new one"
    return UnknownChannelError(f"{unknown('channel', name, known)}. {fix}")
