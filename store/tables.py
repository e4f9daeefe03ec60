"""The tables. A change here needs a revision in `migrations/versions`."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    DateTime,
    Float,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

metadata = MetaData()


def now() -> datetime:
    return datetime.now(UTC)


def _table(name: str, *parts: Any) -> Table:
    created_at = Column("created_at", DateTime(timezone=True), nullable=False, default=now)
    return Table(name, metadata, Column("id", Integer, primary_key=True), created_at, *parts)


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _link(name: str, table: str) -> Column[int]:
    return Column(name, Integer, ForeignKey(f"{table}.id"), nullable=False, index=True)


# `shipped` is the hash of the package's own description at the time, so that an upgrade can take over from it.
ops = _table("ops", *_required(Text, "name", "shipped"), *_required(JSON, "description"))

campaigns = _table(
    "campaigns",
    *_required(Text, "name", "target", "status"),
    *_required(JSON, "toolchain", "definition"),
    Column("finished_at", DateTime(timezone=True)),
)

# Families and toolchains are canonical JSON text, so that equal ones compare equal in any database.
subjects = _table(
    "subjects",
    *_required(Text, "op", "family", "target", "toolchain"),
    UniqueConstraint("op", "family", "target", "toolchain", name="uq_subjects"),
)

# A build depends on the architecture and the compiler alone, so one made without a GPU serves a later campaign.
builds = _table(
    "builds",
    *_required(Text, "op", "family", "arch", "triton", "variant", "source", "status", "detail", "binary_hash"),
    *_required(JSON, "config", "resources"),
    Index("ix_builds_family", "op", "family", "arch", "triton"),
)

trials = _table(
    "trials",
    _link("campaign_id", "campaigns"),
    _link("subject_id", "subjects"),
    *_required(BigInteger, "tokens"),
    *_required(Text, "variant", "source", "status", "detail", "stage", "heat", "timing", "cache_policy"),
    *_required(JSON, "config", "samples_us", "errors"),
    Column("latency_us", Float),
)

# `results` holds what a reader without the kernels cannot work out: PyTorch's times, the floor, byte counts.
promotions = _table(
    "promotions",
    _link("campaign_id", "campaigns"),
    _link("subject_id", "subjects"),
    *_required(JSON, "winners", "barred", "results"),
)

snapshots = _table("snapshots", *_required(Text, "digest", "document"), UniqueConstraint("digest", name="uq_snapshots"))

# The last publication names the live snapshot.
publications = _table("publications", *_required(Text, "digest", "reason"))
