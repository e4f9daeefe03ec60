"""Rows of other engines' files. They are stored as they came, so that winners depend on their set alone."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from kernelpick.core.errors import InputError, show
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.hardware.toolchain import parse_toolchain
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.imported.compose import compose
from kernelpick.core.snapshot.imported.rows import CELL, NAME, ImportedRow, Verdict, judge
from kernelpick.core.snapshot.imported.rules import never_picked
from kernelpick.core.snapshot.winners import Promotion
from kernelpick.core.spec.fields import check_fields
from kernelpick.core.spec.imported import OPS, ImportedOp
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Values
from kernelpick.store import records, tables
from kernelpick.store.checks import Misfit, list_of, mapping_of, optional, pair, record, such_that, text, whole

_UIDS = sa.select(tables.imports.c.id, tables.imports.c.uid)
_last: dict[frozenset[str], tuple[list[OpSpec], list[Promotion]]] = {}


def add(connection: sa.Connection, standing: Sequence[int], rows: Sequence[ImportedRow]) -> list[Verdict]:
    verdicts, new = judge(load(connection, standing), rows)
    tables_of: dict[str, dict[tuple[Any, ...], list[ImportedRow]]] = defaultdict(lambda: defaultdict(list))
    for row in new:
        tables_of[row.op][row.family, row.target, row.toolchain].append(row)
    batches = [{"op": op, "content": list(map(_table, own.values()))} for op, own in tables_of.items()]
    records.append(connection, tables.imports, list(map(records.stamped, batches)))
    return verdicts


def load(connection: sa.Connection, ids: Sequence[int]) -> list[ImportedRow]:
    """Ops that only a later release knows are left out."""
    column = tables.imports.c
    query = sa.select(column.op, column.content).where(column.op.in_(OPS)).order_by(column.id)
    return [
        row
        for batch in records.batches(ids)
        for op, content in connection.execute(query.where(column.id.in_(batch)))
        for table in content
        for row in _rows(op, table)
    ]


def live_rows(connection: sa.Connection, published: Sequence[int], standing: Sequence[int]) -> list[ImportedRow]:
    """An import that changes no answer makes no publication, yet may bring a later layout for export to write."""
    rows = load(connection, published)
    if set(published) < set(standing):
        with_later = load(connection, standing)
        if Snapshot(*compose(with_later)).digest == Snapshot(*compose(rows)).digest:
            return with_later
    return rows


def composed(connection: sa.Connection, ids: Sequence[int]) -> tuple[list[OpSpec], list[Promotion]]:
    """The last result is kept, since a tuner composes often. A uid stands for the same rows in any database."""
    wanted = set(ids)
    uids = frozenset(row.uid for row in connection.execute(_UIDS) if row.id in wanted)
    if (result := _last.get(uids)) is None:
        result = compose(load(connection, ids))
        _last.clear()
        _last[uids] = result
    return result


def _table(rows: Sequence[ImportedRow]) -> dict[str, Any]:
    subject = {"family": rows[0].family, "target": rows[0].target.name, "toolchain": rows[0].toolchain}
    return subject | {"rows": [{name: getattr(row, name) for name in _ROW} for row in rows]}


def _rows(op: str, table: dict[str, Any]) -> Iterator[ImportedRow]:
    family, target, toolchain = Values(table["family"]), parse_target(table["target"]), Values(table["toolchain"])
    for row in table["rows"]:
        yield ImportedRow(
            op,
            family,
            target,
            tuple((key, Values(config)) for key, config in row["entries"]),
            toolchain,
            row["latency_us"],
            Values(row["details"]),
            tuple(row["stack"]),
            row["place"],
            row["spelling"],
            row["origin"],
        )


def check(name: str, content: Any) -> None:
    """Raises `Misfit` for a bundle's rows that the readers of files would not have made."""
    if name not in OPS:
        raise Misfit(f"is for the op {show(name)}, which this release cannot import")
    for table in list_of(_TABLE)(content):
        try:
            _check_table(OPS[name], table)
        except InputError as error:
            raise Misfit(f"has bad rows: {error}") from None


def _check_table(op: ImportedOp, table: dict[str, Any]) -> None:
    family = table["family"]
    named = [value for value in family.values() if isinstance(value, str) and NAME.fullmatch(value)]
    fields = [replace(field, choices=[*field.choices, *named]) if field.choices else field for field in op.fields]
    if check_fields(op.name, fields, family) != family or parse_toolchain(table["toolchain"]) != table["toolchain"]:
        raise InputError(f"the family {show(family)} or its toolchain is incomplete")
    parse_target(table["target"])
    for row in table["rows"]:
        keys = [key for key, _ in row["entries"]]
        if len(set(keys)) != (max(len(keys), 1) if op.whole_files else 1) or len(set(keys)) < len(keys):
            raise InputError(f"a row of {op.name} cannot have the keys {show(keys)}")
        for key in keys:
            if cause := never_picked(op.rule, Values(family), key):
                raise InputError(f"{show(key)}: {cause}")


def _is_cell(value: Any) -> bool:
    if isinstance(value, str):
        return bool(CELL.fullmatch(value))
    return value is None or (isinstance(value, int | float) and abs(value) < 2**63 and math.isfinite(value))


_name = such_that("a plain name", lambda v: isinstance(v, str) and (not v or NAME.fullmatch(v)))
_cell = such_that("a number, true, false, null or plain text", _is_cell)


def _cells(value: Any) -> Any:
    list_of(_name)(list(mapping_of(_cell)(value)))
    return value


_ROW = {
    "entries": list_of(pair(such_that("a count or a name", lambda v: type(v) in (int, str)), _cells)),
    "latency_us": optional(such_that("a time above zero", lambda v: type(v) is float and 0 < v < 1e15)),
    "details": _cells,
    "stack": list_of(whole(0, 2**31)),
    "place": whole(0, 2**31),
    "spelling": _name,
    "origin": text,
}
_TABLE = record(family=mapping_of(_cell), target=text, toolchain=mapping_of(text), rows=list_of(record(**_ROW)))
