"""Between tables and bundles. Rows keep their uid and sequence, so the order of imports changes nothing."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from kernelpick.core.snapshot.imported.rows import OUTCOMES, Verdict
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import canonical_json, spell
from kernelpick.store import records, standing, tables
from kernelpick.store.bundle import KINDS, Bundle, Record
from kernelpick.store.encoding import iso

# Columns that mean nothing in another database, or that follow from the others.
_LOCAL = ("id", "campaign_id", "subject_id", "latency_us")


@dataclass
class ImportReport:
    """Every record counts under one outcome.

    A conflicting promotion was stored, but met another machine's for the same subject; the later one stands.
    `verdicts` has one for each row of engines' files. `totals` counts the bundles' records alone.
    """

    counts: dict[str, dict[str, int]] = field(default_factory=lambda: {k: dict.fromkeys(OUTCOMES, 0) for k in KINDS})
    conflicts: list[str] = field(default_factory=list)
    snapshot: str | None = None
    verdicts: list[Verdict] = field(default_factory=list)

    @property
    def totals(self) -> dict[str, int]:
        return {outcome: sum(counts[outcome] for counts in self.counts.values()) for outcome in OUTCOMES}

    def to_dict(self) -> dict[str, Any]:
        return {**self.totals, "records": self.counts, "conflicts": self.conflicts, "snapshot": self.snapshot}


def gather(connection: sa.Connection, with_trials: bool) -> dict[str, list[Record]]:
    """Leaves out what a rollback withdrew, so that it does not go live elsewhere."""
    gone = {table.name: standing.withdrawn(connection, table) for table in (*standing.RANKED, tables.imports)}
    gone[tables.ops.name] -= standing.op_ids(connection)
    campaigns = {row["id"]: row["uid"] for row in _rows(connection, tables.campaigns)}
    places: dict[int, int] = {}
    content: dict[str, list[Record]] = {kind: [] for kind in KINDS}
    for kind in KINDS if with_trials else ("ops", "campaigns", "promotions", "imports"):
        for row in _rows(connection, tables.metadata.tables[kind]):
            if row["id"] not in gone.get(kind, ()):
                record = _record(row)
                if "subject_id" in row:
                    record["campaign"] = campaigns[row["campaign_id"]]
                    record["subject"] = places.setdefault(row["subject_id"], len(places))
                content[kind].append(record)
    subjects = {
        row["id"]: {"op": row["op"], "target": row["target"]} | {k: json.loads(row[k]) for k in ("family", "toolchain")}
        for row in _rows(connection, tables.subjects)
    }
    return {"subjects": [subjects[id_] for id_ in places], **content}


def _rows(connection: sa.Connection, table: sa.Table) -> Iterator[sa.RowMapping]:
    yield from connection.execute(sa.select(table).order_by(table.c.id)).mappings()


def _record(row: sa.RowMapping) -> Record:
    record = {str(name): value for name, value in row.items() if name not in _LOCAL}
    for name in ("created_at", "finished_at"):
        if record.get(name):
            record[name] = iso(record[name], "microseconds")
    if "family" in record:
        record["family"] = json.loads(record["family"])
    if "description" in record:  # An earlier release's may lack keys that have defaults.
        record["description"] = OpSpec.from_dict(record["description"]).to_dict()
    return record


def merge(connection: sa.Connection, bundle: Bundle, report: ImportReport) -> None:
    keys = [each | {k: canonical_json(each[k]) for k in ("family", "toolchain")} for each in bundle.subjects]
    subjects = [records.find_or_add(connection, tables.subjects, key, *key) for key in keys]
    campaigns: dict[str, int] = {}
    for kind in KINDS:
        table, incoming = tables.metadata.tables[kind], bundle.records[kind]
        known = _ids(connection, table, incoming)
        new = [record for record in incoming if record["uid"] not in known]
        conflicts = list(_conflicts(connection, bundle, subjects, new)) if table is tables.promotions else []
        for batch in records.batches(new):
            records.append(connection, table, [_row(record, campaigns, subjects) for record in batch])
        if table is tables.campaigns:
            campaigns = _ids(connection, table, incoming)
            _end_campaigns(connection, [record for record in incoming if record["uid"] in known])
        report.conflicts += conflicts
        report.counts[kind]["conflicting"] += len(conflicts)
        report.counts[kind]["added"] += len(new) - len(conflicts)
        report.counts[kind]["duplicate"] += len(known)


def _ids(connection: sa.Connection, table: sa.Table, incoming: Sequence[Record]) -> dict[str, int]:
    return {
        uid: id_
        for batch in records.batches([record["uid"] for record in incoming])
        for uid, id_ in connection.execute(sa.select(table.c.uid, table.c.id).where(table.c.uid.in_(batch)))
    }


def _row(record: Record, campaigns: dict[str, int], subjects: Sequence[int]) -> dict[str, Any]:
    row = dict(record)
    if "subject" in row:
        row["campaign_id"], row["subject_id"] = campaigns[row.pop("campaign")], subjects[row.pop("subject")]
    if "family" in row:
        row["family"] = canonical_json(row["family"])
    if "samples_us" in row:
        row["latency_us"] = statistics.median(row["samples_us"]) if row["samples_us"] else None
    return row


def _end_campaigns(connection: sa.Connection, incoming: Sequence[Record]) -> None:
    """One that was still running in an earlier bundle."""
    for record in incoming:
        if record["finished_at"]:
            change = tables.campaigns.update().filter_by(uid=record["uid"], finished_at=None)
            connection.execute(change.values(status=record["status"], finished_at=record["finished_at"]))


def _conflicts(
    connection: sa.Connection, bundle: Bundle, subjects: Sequence[int], new: Sequence[Record]
) -> Iterator[str]:
    """The subjects whose standing promotion differs from the bundle's, and was not known where that was made."""
    carried = {record["uid"] for record in bundle.records["promotions"]}
    here = standing.promotion_ids(connection)
    latest = {record["subject"]: record for record in sorted(new, key=lambda r: (r["sequence"], r["uid"]))}
    for place, theirs in latest.items():
        if subjects[place] not in here:
            continue
        ours = connection.execute(sa.select(tables.promotions).filter_by(id=here[subjects[place]])).one()
        if ours.uid not in carried and (ours.winners, ours.barred) != (theirs["winners"], theirs["barred"]):
            subject = bundle.subjects[place]
            later = "imported" if (theirs["sequence"], theirs["uid"]) > (ours.sequence, ours.uid) else "database's"
            name = f"{subject['op']} {spell(subject['family'])} on {subject['target']}"
            yield f"{name}: the {later} one is later, and stands"
