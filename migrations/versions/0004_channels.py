"""Channels, overrides and heartbeats; imports by family, and snapshots in shared pieces. Old snapshots stay whole."""

import hashlib
import json
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    # Columns come with defaults, because SQLite would have to copy a table to make one required afterwards.
    for name in ("campaigns", "publications", "usage"):
        op.add_column(name, sa.Column("channel", sa.Text, nullable=False, server_default="stable"))
    op.add_column("campaigns", sa.Column("heartbeat_at", sa.DateTime(timezone=True)))
    op.add_column("publications", sa.Column("basis", sa.Text, nullable=False, server_default=""))
    op.create_index("ix_publications_channel", "publications", ["channel", "id"])
    op.add_column("snapshots", sa.Column("manifest", sa.LargeBinary))
    op.add_column("snapshots", fetched_at := sa.Column("fetched_at", sa.DateTime(timezone=True)))
    # Nobody recorded who fetched them, so an engine may be pinned to any.
    snapshots = sa.table("snapshots", sa.column(fetched_at.name, fetched_at.type))
    op.get_bind().execute(snapshots.update().values(fetched_at=datetime.now(UTC)))
    op.create_table("pieces", sa.Column("hash", sa.Text, primary_key=True), *_required(sa.LargeBinary, "content"))
    op.create_table(
        "overrides",
        sa.Column("id", sa.Integer, primary_key=True),
        *_required(sa.DateTime(timezone=True), "created_at"),
        sa.Column("uid", sa.Text, nullable=False, index=True, unique=True),
        *_required(sa.JSON, "content"),
        sa.Column("sequence", sa.BigInteger, nullable=False, index=True),
    )
    _split_imports()
    _list_members()


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _place(name: str, family: dict[str, Any]) -> int:
    sizes = sorted((field, value) for field, value in family.items() if type(value) is int and value > 1)
    return int.from_bytes(hashlib.sha256(repr((name, sizes)).encode()).digest()[:4])


def _rows(name: str, *plain: str, documents: tuple[str, ...] = ()) -> Any:
    table = sa.table(name, sa.column("id"), *map(sa.column, plain), *(sa.column(each, sa.JSON) for each in documents))
    return op.get_bind().execute(sa.select(table).order_by(table.c.id)).all()


def _drop(table: str, *columns: str) -> None:
    with op.batch_alter_table(table) as batch:
        for column in columns:
            batch.drop_column(column)


def _split_imports() -> None:
    found = _rows("imports", "op", documents=("content",))
    op.add_column("imports", sa.Column("samples", sa.JSON, nullable=False, server_default="[]"))
    _drop("imports", "content")
    import_tables = op.create_table(
        "import_tables",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("import_id", sa.Integer, sa.ForeignKey("imports.id"), nullable=False, index=True),
        *_required(sa.BigInteger, "place"),
        *_required(sa.JSON, "content"),
    )
    op.create_index("ix_import_tables_place", "import_tables", ["place", "import_id"])
    imports = sa.table("imports", sa.column("id"), sa.column("samples", sa.JSON))
    for id_, name, content in found:
        samples = {item: each["family"] for each in content for item in each["family"].items() if type(item[1]) is str}
        op.get_bind().execute(imports.update().filter_by(id=id_).values(samples=list(samples.values())))
        new = [{"import_id": id_, "place": _place(name, each["family"]), "content": each} for each in content]
        op.bulk_insert(import_tables, new)


def _list_members() -> None:
    memberships = op.create_table(
        "memberships",
        sa.Column("id", sa.Integer, primary_key=True),
        *_required(sa.Text, "channel", "kind", "op", "key"),
        *_required(sa.Integer, "row_id"),
        *_required(sa.BigInteger, "place", "sequence"),
        sa.Column("since", sa.Integer, index=True),
        sa.Column("until", sa.Integer),
    )
    op.create_index("ix_memberships_row", "memberships", ["kind", "row_id"])
    op.create_index("ix_memberships_place", "memberships", ["kind", "place"])
    op.create_index("ix_memberships_sequence", "memberships", ["sequence"])
    subjects = {
        id_: (name, _place(name, json.loads(family))) for id_, name, family in _rows("subjects", "op", "family")
    }
    # Each row's op, key, place and sequence.
    kinds = {
        "ops": {id_: (name, name, 0, sequence) for id_, name, sequence in _rows("ops", "name", "sequence")},
        "imports": {id_: (name, name, 0, 0) for id_, name in _rows("imports", "op")},
        "promotions": {
            id_: (subjects[subject][0], str(subject), subjects[subject][1], sequence)
            for id_, subject, sequence in _rows("promotions", "subject_id", "sequence")
        },
    }
    publications = _rows("publications", "kind", documents=("members", "withdrawn"))
    for kind, rows in kinds.items():
        new = [
            dict(zip(("op", "key", "place", "sequence"), rows[id_], strict=True))
            | {"channel": "stable", "kind": kind, "row_id": id_, "since": since, "until": until}
            for id_, spans in _spans(kind, rows, publications).items()
            for since, until in spans
        ]
        op.bulk_insert(memberships, new)
    _drop("publications", "members", "withdrawn")


def _spans(kind: str, rows: dict[int, Any], publications: Any) -> dict[int, list[list[int | None]]]:
    """A publication listed the rows that stood. Those that they had replaced counted too, unless withdrawn."""
    spans: dict[int, list[list[int | None]]] = defaultdict(list)
    counted, gone, rollback = set(), set(), None
    for publication, what, members, withdrawn in publications:
        if what == "rollback":
            gone, rollback = set(withdrawn.get(kind, ())), publication
        stood = set(members.get(kind, ()))
        latest = {rows[id_][1]: rows[id_][3] for id_ in stood}
        now = stood | {id_ for id_, row in rows.items() if row[3] < latest.get(row[1], 0) and id_ not in gone}
        for id_ in now - counted:
            spans[id_].append([publication, None])
        for id_ in counted - now:
            spans[id_][-1][1] = publication
        counted = now
    for id_ in rows.keys() - counted:
        if id_ not in gone:
            spans[id_].append([None, None])
        elif not spans[id_]:
            spans[id_].append([rollback, rollback])
    return dict(sorted(spans.items()))
