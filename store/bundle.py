"""Bundles: a database's results as one JSON document, to carry to another. A bundle is data, and names no code."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelpick.core.errors import InputError, show
from kernelpick.store import encoding

FORMAT = "kernelpick-bundle"
VERSION = 1
MAX_BYTES = 256 * 2**20
# Of one request. A tuner sends its results in parts.
MAX_UPLOAD_BYTES = 32 * 2**20
# The lists of records, in the order in which they can be written.
KINDS = ("ops", "campaigns", "builds", "trials", "promotions", "imports", "overrides", "comparisons")
# Left out where they are empty, so that a release from before them can read the bundle.
OPTIONAL = ("imports", "overrides", "comparisons")
_MARK = re.compile(rb'"format"\s*:\s*"%s"' % FORMAT.encode())
_AGAIN = "Write it again with `kernelpick export --format bundle -o FILE`"

Record = dict[str, Any]


@dataclass(frozen=True)
class Bundle:
    """Checked records by kind, and the subjects that they refer to by position."""

    subjects: list[Record]
    records: Mapping[str, list[Record]]

    @property
    def counts(self) -> dict[str, int]:
        return {kind: len(each) for kind, each in self.records.items() if each or kind not in OPTIONAL}


def is_bundle(data: bytes) -> bool:
    """Also true of one that is cut short, so that it is refused as a damaged bundle."""
    return _MARK.search(data) is not None


def write(content: Mapping[str, list[Record]]) -> str:
    content = {kind: each for kind, each in content.items() if each or kind not in OPTIONAL}
    return encoding.dumps({"format": FORMAT, "version": VERSION, "digest": _digest(content), **content})


def read(data: bytes, origin: str) -> Bundle:
    """Checks all of it. `origin` says in messages where it came from."""
    from kernelpick.store import schema

    if len(data) > MAX_BYTES:
        raise InputError(f"{origin} is over the {MAX_BYTES >> 20} MiB limit for a bundle. Export it with --no-trials")
    try:
        document = encoding.loads(data)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deep" if isinstance(error, RecursionError) else str(error)[:100]
        raise InputError(f"{origin} is cut short or damaged ({cause}). {_AGAIN}") from None
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise InputError(f"{origin} is not a bundle. {_AGAIN}")
    if (version := document.pop("version", None)) != VERSION:
        raise InputError(
            f"{origin} is a bundle of version {show(version)}, and this release reads {VERSION}. Upgrade kernelpick"
        )
    digest = document.pop("digest", None)
    try:
        schema.check(document)
    except InputError as error:
        raise InputError(f"{origin} is not a usable bundle: {error}. {_AGAIN}") from None
    if digest != _digest(document):
        raise InputError(f"{origin} does not match its digest, so it was edited or damaged. {_AGAIN}")
    return Bundle(document["subjects"], {kind: document.get(kind, []) for kind in KINDS})


def _digest(content: Mapping[str, Any]) -> str:
    # Not `content_hash`, which refuses the NaNs that failed trials hold.
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
