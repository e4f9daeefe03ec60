"""Rows of other engines' files. They are stored as they came, so that winners depend on their set alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.imported.compose import describe
from kernelpick.core.snapshot.imported.rows import ImportedRow, Verdict, judge, labelled
from kernelpick.core.snapshot.places import place_of
from kernelpick.core.spec.imported import OPS
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Values
from kernelpick.store import members, records, tables
from kernelpick.store.members import IMPORTS, MEMBER, Condition, View

TABLE = tables.import_tables.c
_KEPT = ("entries", "latency_us", "details", "stack", "place", "spelling", "origin")
# Left out where they are unset, so that a release from before them can read the bundle.
_OPTIONAL = ("label", "generation")

Content = Sequence[Mapping[str, Any]]


def add(
    connection: sa.Connection, channel: str, rows: Sequence[ImportedRow], label: str, replace: bool
) -> list[Verdict]:
    places = sorted({place_of(op, family) for op, family in {(row.op, row.family) for row in rows}})
    view = View.pending(channel)
    known = [row for batch in records.batches(places) for row in load(connection, view, TABLE.place.in_(batch))]
    if label or replace:
        rows = labelled(known, rows, label, members.next_sequence(connection) if replace else 0)
    verdicts, new = judge(known, rows)
    tables_of: dict[str, dict[tuple[Any, ...], list[ImportedRow]]] = defaultdict(lambda: defaultdict(list))
    for row in new:
        tables_of[row.op][row.family, row.target, row.toolchain].append(row)
    for op, own in tables_of.items():
        id_ = write(connection, records.stamped({"op": op, "content": list(map(_table, own.values()))}))
        members.enter(connection, channel, [members.member(IMPORTS, id_, op)])
    return verdicts


def write(connection: sa.Connection, record: Mapping[str, Any]) -> int:
    """`record` is a new import in the form that a bundle holds."""
    row, content = {name: value for name, value in record.items() if name != "content"}, record["content"]
    samples = {item: table["family"] for table in content for item in table["family"].items() if type(item[1]) is str}
    row["samples"] = list(dict.fromkeys(map(Values, samples.values())))
    id_ = records.find_or_add(connection, tables.imports, row, "uid")
    for batch in records.batches(content):
        new = [{"import_id": id_, "place": place_of(row["op"], table["family"]), "content": table} for table in batch]
        records.append(connection, tables.import_tables, new)
    return id_


def content_of(connection: sa.Connection, id_: int) -> Content:
    return list(connection.scalars(sa.select(TABLE.content).filter_by(import_id=id_).order_by(TABLE.id)))


def counted(view: View) -> Condition:
    """Ops that only a later release knows are left out."""
    # The sum keeps SQLite from walking a whole import by its index, when it is asked for a few places.
    return (TABLE.import_id + 0).in_(sa.select(MEMBER.row_id).where(view.holds(IMPORTS), MEMBER.op.in_(OPS)))


def load(connection: sa.Connection, view: View, *where: Condition) -> list[ImportedRow]:
    op = sa.select(tables.imports.c.op).filter_by(id=TABLE.import_id).scalar_subquery()
    found = connection.execute(sa.select(TABLE.id, op, TABLE.content).where(counted(view), *where)).all()
    return [row for _, name, table in sorted(found, key=lambda each: each.id) for row in _rows(name, table)]


def specs(connection: sa.Connection, view: View) -> Iterable[OpSpec]:
    families: dict[str, list[Values]] = defaultdict(list)
    for row in view.ranked(connection, tables.imports, MEMBER.op.in_(OPS)):
        families[row["op"]] += map(Values, row["samples"])
    return (describe(OPS[name], own) for name, own in families.items())


def _table(rows: Sequence[ImportedRow]) -> dict[str, Any]:
    subject = {"family": rows[0].family, "target": rows[0].target.name, "toolchain": rows[0].toolchain}
    return subject | {"rows": list(map(_record, rows))}


def _record(row: ImportedRow) -> dict[str, Any]:
    return {name: getattr(row, name) for name in (*_KEPT, *(name for name in _OPTIONAL if getattr(row, name)))}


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
            row.get("label", ""),
            row.get("generation", 0),
        )
