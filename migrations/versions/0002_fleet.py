"""Usage counts, rollbacks, and identities for the rows that travel between databases."""

import hashlib
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# The ranked tables, each with the column that says which rows compete.
_RANKED = {"ops": "name", "promotions": "subject_id"}


def upgrade() -> None:
    op.create_table(
        "usage",
        sa.Column("key", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("op", "target", "toolchain", "shape")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("hits", "misses")),
        sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
    )
    # Columns come with defaults, because SQLite would have to copy a table to make one required afterwards.
    for name in ("ops", "campaigns", "builds", "trials", "promotions"):
        op.add_column(name, sa.Column("uid", sa.Text, nullable=False, server_default=""))
        _update(name, [{"row": id_, "uid": _uid(name, id_, at)} for id_, at in _rows(name)], uid=sa.Text)
        op.create_index(f"ix_{name}_uid", name, ["uid"], unique=True)
    for name in _RANKED:
        op.add_column(name, sa.Column("sequence", sa.BigInteger, nullable=False, server_default="0"))
        changes, last = [], 0
        for id_, at in _rows(name):
            last = max(at, last + 1)  # The order was the ids', whatever the clock did.
            changes.append({"row": id_, "sequence": last})
        _update(name, changes, sequence=sa.BigInteger)
        op.create_index(f"ix_{name}_sequence", name, ["sequence"])
    op.add_column("publications", sa.Column("kind", sa.Text, nullable=False, server_default="publish"))
    op.add_column("publications", sa.Column("previous", sa.Integer))
    for name in ("members", "withdrawn"):
        op.add_column("publications", sa.Column(name, sa.JSON, nullable=False, server_default="{}"))
    _link_publications()


def _link_publications() -> None:
    """Each was composed of the latest rows at its time."""
    rows = {name: _rows(name, key) for name, key in _RANKED.items()}
    previous = None
    for id_, published_at in _rows("publications"):
        members = {
            name: sorted({key: row for row, at, key in rows[name] if at <= published_at}.values()) for name in _RANKED
        }
        _update(
            "publications",
            [{"row": id_, "previous": previous, "members": members}],
            previous=sa.Integer,
            members=sa.JSON,
        )
        previous = id_


def _uid(table: str, id_: int, at: int) -> str:
    """Not random, so that two copies of one database know each other's rows."""
    return hashlib.sha256(f"{table} {id_} {at}".encode()).hexdigest()[:32]


def _rows(name: str, *more: str) -> list[tuple]:
    """Each row's id and its time in microseconds, oldest first."""
    table = sa.table(name, sa.column("id"), sa.column("created_at", sa.DateTime(timezone=True)), *map(sa.column, more))
    epoch = datetime.fromtimestamp(0, UTC)
    return [
        (id_, (at.replace(tzinfo=at.tzinfo or UTC) - epoch) // timedelta(microseconds=1), *rest)
        for id_, at, *rest in op.get_bind().execute(sa.select(table).order_by(table.c.id))
    ]


def _update(name: str, changes: list[dict], **columns: type) -> None:
    table = sa.table(name, sa.column("id"), *(sa.column(column, kind) for column, kind in columns.items()))
    if changes:
        op.get_bind().execute(table.update().where(table.c.id == sa.bindparam("row")), changes)
