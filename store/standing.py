"""Which op descriptions and promotions stand: of each op or subject, the latest that no rollback has withdrawn."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.core.snapshot.winners import Promotion, Subject
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import canonical_json, content_hash
from kernelpick.store import imports, records, rows, tables

# Row ids, by the name of their table.
Members = Mapping[str, Sequence[int]]
# The ranked tables, each with the column that says which rows compete.
RANKED = {tables.ops: tables.ops.c.name, tables.promotions: tables.promotions.c.subject_id}


def next_sequence(connection: sa.Connection, table: sa.Table) -> int:
    """The time in microseconds, but after every row here: an imported one may come from a clock that runs ahead."""
    return max(time.time_ns() // 1000, int(connection.scalar(sa.select(sa.func.max(table.c.sequence))) or 0) + 1)


def ranked(connection: sa.Connection, table: sa.Table, *where: sa.ColumnElement[bool]) -> list[tuple[int, Any]]:
    """Each row's id with its op's name or subject's id, latest first."""
    found = connection.execute(sa.select(table.c.sequence, table.c.uid, table.c.id, RANKED[table]).where(*where))
    # Sorted here, because databases collate text differently.
    return [(id_, key) for _, _, id_, key in sorted(map(tuple, found), reverse=True)]


def _last_rollback(connection: sa.Connection, column: str, table: sa.Table) -> set[int]:
    entry = tables.publications.c
    found = connection.scalar(sa.select(entry[column]).filter_by(kind="rollback").order_by(entry.id.desc()).limit(1))
    return set(found.get(table.name, ())) if found else set()


def withdrawn(connection: sa.Connection, table: sa.Table) -> set[int]:
    return _last_rollback(connection, "withdrawn", table)


def _latest(ranking: Iterable[tuple[int, Any]], without: Collection[int] = ()) -> dict[Any, int]:
    latest: dict[Any, int] = {}
    for id_, key in ranking:
        if id_ not in without:
            latest.setdefault(key, id_)
    return latest


def promotion_ids(connection: sa.Connection, *where: sa.ColumnElement[bool]) -> dict[int, int]:
    """The standing promotion's id by its subject's, latest first."""
    return _latest(ranked(connection, tables.promotions, *where), withdrawn(connection, tables.promotions))


def load_promotions(connection: sa.Connection, ids: Sequence[int]) -> dict[int, Promotion]:
    promotion, subject = tables.promotions.c, tables.subjects.c
    query = sa.select(
        promotion.id, promotion.winners, promotion.barred, subject.op, subject.family, subject.target, subject.toolchain
    ).join_from(tables.promotions, tables.subjects)
    found = {
        row["id"]: rows.promotion_from(row)
        for batch in records.batches(ids)
        for row in connection.execute(query.where(promotion.id.in_(batch))).mappings()
    }
    return {id_: found[id_] for id_ in ids}


def _promotions(connection: sa.Connection, *where: sa.ColumnElement[bool]) -> dict[int, Promotion]:
    return load_promotions(connection, list(promotion_ids(connection, *where).values()))


def of_subject(subject: Subject) -> sa.ColumnElement[bool]:
    found = sa.select(tables.subjects.c.id).filter_by(**rows.subject_row(subject))
    return tables.promotions.c.subject_id == found.scalar_subquery()


def promotion(connection: sa.Connection, subject: Subject) -> Promotion | None:
    return next(iter(_promotions(connection, of_subject(subject)).values()), None)


def held_back(connection: sa.Connection) -> set[Subject]:
    if not (gone := withdrawn(connection, tables.promotions)):
        return set()
    ids = [id_ for id_ in _latest(ranked(connection, tables.promotions)).values() if id_ in gone]
    return {each.subject for each in load_promotions(connection, ids).values()}


def _shipped_hash(op: str) -> str:
    return content_hash(shipped().ops[op].to_dict()) if op in shipped().ops else ""


def _descriptions(connection: sa.Connection, *where: sa.ColumnElement[bool]) -> dict[str, list[sa.RowMapping]]:
    """Each op's recorded descriptions, latest first. One counts until the package's own changes."""
    recorded = connection.execute(sa.select(tables.ops).where(*where)).mappings().all()
    hashes = {name: _shipped_hash(name) for name in {row["name"] for row in recorded}}
    by_name = defaultdict(list)
    for row in sorted(recorded, key=lambda row: (row["sequence"], row["uid"]), reverse=True):
        if row["shipped"] == hashes[row["name"]]:
            by_name[row["name"]].append(row)
    return by_name


def describe(connection: sa.Connection, spec: OpSpec) -> None:
    """Records the op's description, unless it is the one that stands."""
    gone = withdrawn(connection, tables.ops)
    recorded = _descriptions(connection, tables.ops.c.name == spec.name).get(spec.name, [])
    shipped_hash = _shipped_hash(spec.name)
    known = next((content_hash(row["description"]) for row in recorded if row["id"] not in gone), shipped_hash)
    description = json.loads(canonical_json(spec.to_dict()))
    if known != content_hash(description):
        row = {"name": spec.name, "shipped": shipped_hash, "description": description}
        records.append(
            connection, tables.ops, [records.stamped(row | {"sequence": next_sequence(connection, tables.ops)})]
        )


def _has_sources(spec: OpSpec | None, promotion: Promotion) -> bool:
    sources = {(variant.name, variant.source) for variant in spec.variants.values()} if spec else set()
    return any((winner.candidate.variant, winner.source) in sources for winner in promotion.winners)


def _ops(connection: sa.Connection, promotions: Mapping[int, Promotion]) -> dict[int, OpSpec]:
    gone = withdrawn(connection, tables.ops)
    restored = _last_rollback(connection, "members", tables.promotions) if gone else promotions.keys()
    since = {p.subject.op: p for id_, p in reversed(list(promotions.items())) if id_ not in restored}
    standing = {}
    for name, recorded in _descriptions(connection).items():
        chosen = next((row for row in recorded if row["id"] not in gone), None)
        spec = OpSpec.from_dict(chosen["description"]) if chosen else shipped().ops.get(name)
        # A run that began before a rollback may promote after it, and needs the description that it was tuned under.
        if name in since and (spec is None or not _has_sources(spec, since[name])):
            for row in recorded:
                if row["id"] in gone and _has_sources(wanted := OpSpec.from_dict(row["description"]), since[name]):
                    chosen, spec = row, wanted
                    break
        if chosen and spec:
            standing[chosen["id"]] = spec
    return standing


def op_ids(connection: sa.Connection) -> set[int]:
    """The descriptions that stand. A withdrawn one is among them if a later promotion needs it."""
    return set(_ops(connection, _promotions(connection)))


def import_ids(connection: sa.Connection) -> list[int]:
    """All that no rollback has withdrawn: imports add up, and none replaces another."""
    return sorted(set(connection.scalars(sa.select(tables.imports.c.id))) - withdrawn(connection, tables.imports))


def compose(connection: sa.Connection) -> tuple[Snapshot, Members]:
    promotions = _promotions(connection)
    ops = _ops(connection, promotions)
    batches = import_ids(connection)
    their_ops, theirs = imports.composed(connection, batches)
    specs = shipped().ops | {spec.name: spec for spec in (*ops.values(), *their_ops)}
    snapshot = Snapshot(specs.values(), [*promotions.values(), *theirs, *shipped().promotions], shipped().compiled)
    members = {tables.ops.name: sorted(ops), tables.promotions.name: sorted(promotions), tables.imports.name: batches}
    return snapshot, members


def withdrawals(connection: sa.Connection, live: Members, restored: Members) -> Members:
    """All the rows that must not count if `restored` is to stand in place of `live`.

    Where the two differ, everything later than the restored row goes, published or not: a later promotion carries
    ranges over from the one before it. Unpublished work on other subjects still awaits its publish.
    """
    result = {}
    for table in RANKED:
        wanted = set(restored.get(table.name, ()))
        differing = wanted.symmetric_difference(live.get(table.name, ()))
        ranking = ranked(connection, table)
        unsettled = {key for id_, key in ranking if id_ in differing}
        gone = withdrawn(connection, table) - wanted
        for id_, key in ranking:
            if id_ in wanted:
                unsettled.discard(key)
            elif key in unsettled:
                gone.add(id_)
        result[table.name] = sorted(gone)
    return result | {tables.imports.name: _import_withdrawals(connection, live, restored)}


def _import_withdrawals(connection: sa.Connection, live: Members, restored: Members) -> list[int]:
    """An op's unpublished imports go with the others, since each left out the rows that those already had."""
    table = tables.imports
    wanted = set(restored.get(table.name, ()))
    differing = wanted.symmetric_difference(live.get(table.name, ()))
    op_of = {row.id: row.op for row in connection.execute(sa.select(table.c.id, table.c.op))}
    unsettled = {op_of[id_] for id_ in differing}
    return sorted((withdrawn(connection, table) | {id_ for id_, op in op_of.items() if op in unsettled}) - wanted)
