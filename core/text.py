"""Text as people save it and read it, and as a terminal may be sent it."""

from __future__ import annotations

import re

from kernelpick.core.errors import InputError

# All but the tab and the line feed, and the marks that reverse the direction of what follows.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def decode(data: bytes, origin: object, max_bytes: int) -> str:
    """A file's text, without a byte-order mark and with every line ended by a line feed alone."""
    from bs4 import UnicodeDammit  # Here, so that no engine loads it.

    if len(data) > max_bytes:
        raise InputError(f"{origin} is over the {max_bytes / 2**20:g} MiB limit; split it")
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise InputError(
            f"{origin} holds zero bytes, so it is no text, or is UTF-16 without a byte-order mark. Save it as UTF-8"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def plural(number: int, one: str, many: str = "") -> str:
    """A number with the words that agree with it.

    >>> plural(1, "trial"), plural(1200, "trial"), plural(0, "family is", "families are")
    ('1 trial', '1,200 trials', '0 families are')
    """
    return f"{number:,} {noun(number, one, many)}"


def noun(number: int, one: str, many: str = "") -> str:
    return one if number == 1 else many or one + "s"


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
