"""JSON files that map keys to configs."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kernelpick.core.errors import InputError, show
from kernelpick.core.snapshot.imported.rows import CELL, NAME
from kernelpick.core.snapshot.imported.rules import Key
from kernelpick.core.values import Values

MAX_ENTRIES = 20_000
MAX_PARAMETERS = 64
_SIZE = re.compile(r"BLOCK_SIZE_|GROUP_SIZE_|tile_|num_(warps|stages)", re.IGNORECASE)


def read_object(text: str, path: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"{path} has the key {show(twice)} twice; keep one")
        return found

    try:
        document = json.loads(text, object_pairs_hook=unique)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: bad JSON ({error.msg}). Its engine would fail too") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is nested too deep, or has a number that is too long") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold an object that maps sizes to configs, got {show(document)}")
    if len(document) > MAX_ENTRIES:
        raise InputError(f"{path} has over {MAX_ENTRIES} entries")
    return document


def config_of(entry: Any, place: str) -> Values:
    """A bad entry refuses its file: without it, its neighbours would answer for sizes that are not theirs."""
    if not isinstance(entry, dict) or not 0 < len(entry) <= MAX_PARAMETERS:
        raise InputError(f"{place} must be an object of 1 to {MAX_PARAMETERS} parameters, got {show(entry)}")
    for name, value in entry.items():
        if not NAME.fullmatch(name):
            raise InputError(f"{place}: {show(name)} is no parameter's name")
        if (isinstance(value, str) and value.strip().lower() in ("true", "false", "null")) or _is_numeral(value):
            raise InputError(f"{place}: {name} is the text {show(value)}; remove its quotation marks")
        is_number = isinstance(value, int | float) and abs(value) < 2**63 and math.isfinite(value)
        if _SIZE.match(name) and (isinstance(value, bool) or not is_number):
            raise InputError(f"{place}: {name} must be a number, got {show(value)}")
        if not (value is None or is_number or (isinstance(value, str) and CELL.fullmatch(value))):
            raise InputError(f"{place}: {name} must be a number, true, false, null or plain text, got {show(value)}")
    return Values({name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in entry.items()})


def _is_numeral(value: object) -> bool:
    return isinstance(value, str) and value.strip().lstrip("-").replace(".", "", 1).isdigit()


def write_object(entries: Iterable[tuple[Key, Values]], heading: Mapping[str, str] = Values()) -> str:
    body = {str(key): dict(sorted(config.items())) or None for key, config in entries}
    return json.dumps({**heading, **body}, indent=4) + "\n"
