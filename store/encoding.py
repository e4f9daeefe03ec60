"""Spellings that every database takes. Compilers print NULs and broken kernels give NaNs, and both are results."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

_FLOAT = "$float"


def storable(text: str) -> str:
    """With NULs, which PostgreSQL refuses, and lone surrogates, which UTF-8 lacks, written as escapes."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def dumps(document: object) -> str:
    """Strict JSON, in which a float that is not finite is `{"$float": "inf"}`."""
    try:
        return json.dumps(document, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return json.dumps(_tagged(document), separators=(",", ":"))


def loads(text: str | bytes) -> Any:
    return json.loads(text, object_hook=_untagged)


def _tagged(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _tagged(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tagged(item) for item in value]
    return {_FLOAT: str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _untagged(mapping: dict[str, Any]) -> object:
    return float(mapping[_FLOAT]) if len(mapping) == 1 and mapping.get(_FLOAT) in ("inf", "-inf", "nan") else mapping


def utc(moment: datetime) -> datetime:
    # SQLite gives back the UTC time that it was given, without the zone.
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)


def iso(moment: datetime, timespec: str = "seconds") -> str:
    return utc(moment).isoformat(timespec=timespec)
