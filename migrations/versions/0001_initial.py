"""Ops, campaigns, builds, trials, promotions and snapshots."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _create(name: str, text: str = "", json: str = "", links: str = "", extra: tuple[Any, ...] = ()) -> None:
    op.create_table(
        name,
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        *(
            sa.Column(f"{x}_id", sa.Integer, sa.ForeignKey(f"{x}s.id"), nullable=False, index=True)
            for x in links.split()
        ),
        *(sa.Column(column, sa.Text, nullable=False) for column in text.split()),
        *(sa.Column(column, sa.JSON, nullable=False) for column in json.split()),
        *extra,
    )


def upgrade() -> None:
    _create("ops", text="name shipped", json="description")
    _create(
        "campaigns",
        text="name target status",
        json="toolchain definition",
        extra=(sa.Column("finished_at", sa.DateTime(timezone=True)),),
    )
    _create(
        "subjects",
        text="op family target toolchain",
        extra=(sa.UniqueConstraint("op", "family", "target", "toolchain", name="uq_subjects"),),
    )
    _create("builds", text="op family arch triton variant source status detail binary_hash", json="config resources")
    op.create_index("ix_builds_family", "builds", ["op", "family", "arch", "triton"])
    _create(
        "trials",
        links="campaign subject",
        text="variant source status detail stage heat timing cache_policy",
        json="config samples_us errors",
        extra=(sa.Column("tokens", sa.BigInteger, nullable=False), sa.Column("latency_us", sa.Float)),
    )
    _create("promotions", links="campaign subject", json="winners barred results")
    _create("snapshots", text="digest document", extra=(sa.UniqueConstraint("digest", name="uq_snapshots"),))
    _create("publications", text="digest reason")
