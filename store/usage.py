"""Counts of hits and misses, within a fixed number of keys."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from kernelpick.core.snapshot.channels import STABLE
from kernelpick.core.usage.counts import MAX_COUNT, MAX_STORED, Usage
from kernelpick.core.values import Values, canonical_json, content_hash
from kernelpick.store import backends, tables

_USAGE = tables.usage.c
_ALL = sa.select(_USAGE.op, _USAGE.target, _USAGE.toolchain, _USAGE.shape, _USAGE.hits, _USAGE.misses)
_COUNTS = ("hits", "misses")
# Keys unseen for this long go first. Among the rest counts decide, so that a flood of odd shapes spares the busy ones.
_IDLE = timedelta(days=7)


def add(connection: sa.Connection, channel: str, usages: Sequence[Usage]) -> int:
    now = tables.now()
    merged: dict[str, dict[str, Any]] = {}
    for usage in usages:
        parts = {"op": usage.op, "target": usage.target}
        parts |= {"toolchain": canonical_json(usage.toolchain), "shape": canonical_json(usage.shape)}
        key = content_hash(parts if channel == STABLE else parts | {"channel": channel})[:32]
        row = merged.setdefault(key, {**parts, "key": key, "channel": channel, "hits": 0, "misses": 0, "seen_at": now})
        for name in _COUNTS:
            row[name] = min(row[name] + max(getattr(usage, name), 0), MAX_COUNT)
    insert = backends.insert(connection, tables.usage)
    sums = {name: _USAGE[name] + insert.excluded[name] for name in _COUNTS}
    changes = {name: sa.case((total > MAX_COUNT, MAX_COUNT), else_=total) for name, total in sums.items()}
    upsert = insert.on_conflict_do_update(index_elements=["key"], set_={**changes, "seen_at": now})
    connection.execute(upsert, list(merged.values()))

    excess = connection.execute(sa.select(sa.func.count()).select_from(tables.usage)).scalar_one() - MAX_STORED
    if excess <= 0:
        return 0
    order = (_USAGE.seen_at == now, _USAGE.seen_at > now - _IDLE, _USAGE.hits + _USAGE.misses, _USAGE.seen_at)
    connection.execute(
        tables.usage.delete().where(_USAGE.key.in_(sa.select(_USAGE.key).order_by(*order).limit(excess)))
    )
    return excess


def read(connection: sa.Connection, **only: str | None) -> list[Usage]:
    """A shape that is asked for in several channels comes once for each."""
    found = connection.execute(_ALL.filter_by(**{name: value for name, value in only.items() if value})).all()
    return [_usage(*row) for row in sorted(found, key=lambda row: (-row.misses, -row.hits, *row))]


def busiest(connection: sa.Connection, channel: str, limit: int) -> list[Usage]:
    query = _ALL.filter_by(channel=channel).order_by((_USAGE.hits + _USAGE.misses).desc(), _USAGE.key).limit(limit)
    return [_usage(*row) for row in connection.execute(query)]


def _usage(op: str, target: str, toolchain: str, shape: str, hits: int, misses: int) -> Usage:
    return Usage(op, target, Values(json.loads(toolchain)), Values(json.loads(shape)), hits, misses)
