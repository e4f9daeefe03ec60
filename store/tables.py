"""The tables. A change here needs a revision in `migrations/versions`."""

from __future__ import annotations

import uuid
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    DateTime,
    Dialect,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    TypeDecorator,
    UniqueConstraint,
    types,
)

from kernelpick.core.snapshot.channels import STABLE
from kernelpick.store.encoding import storable

metadata = MetaData()


class Text(TypeDecorator[str]):
    impl = types.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and storable(value)


def new_uid() -> str:
    return uuid.uuid4().hex


def now() -> datetime:
    return datetime.now(UTC)


def _table(name: str, *parts: Any) -> Table:
    created_at = Column("created_at", DateTime(timezone=True), nullable=False, default=now)
    return Table(name, metadata, Column("id", Integer, primary_key=True), created_at, *parts)


def _portable(name: str, *parts: Any) -> Table:
    """A row's `uid` is the same in every database, so a repeated write or import adds nothing."""
    return _table(name, Column("uid", Text, nullable=False, index=True, unique=True), *parts)


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _sequence() -> Column[int]:
    """Says which row is the later. Unlike an id, it is the same in every database."""
    return Column("sequence", BigInteger, nullable=False, index=True)


def _link(name: str, table: str) -> Column[int]:
    return Column(name, Integer, ForeignKey(f"{table}.id"), nullable=False, index=True)


def _channel() -> Column[str]:
    return Column("channel", Text, nullable=False, default=STABLE)


# `shipped` is the hash of the package's own description at the time, so that an upgrade can take over from it.
ops = _portable("ops", *_required(Text, "name", "shipped"), *_required(JSON, "description"), _sequence())

campaigns = _portable(
    "campaigns",
    *_required(Text, "name", "target", "status"),
    *_required(JSON, "toolchain", "definition"),
    Column("finished_at", DateTime(timezone=True)),
    Column("heartbeat_at", DateTime(timezone=True)),
    _channel(),
)

# Families and toolchains are canonical JSON text, so that equal ones compare equal in any database.
subjects = _table(
    "subjects",
    *_required(Text, "op", "family", "target", "toolchain"),
    UniqueConstraint("op", "family", "target", "toolchain", name="uq_subjects"),
)

# A build depends on the architecture and the compiler alone, so one made without a GPU serves a later campaign.
builds = _portable(
    "builds",
    *_required(Text, "op", "family", "arch", "triton", "variant", "source", "status", "detail", "binary_hash"),
    *_required(JSON, "config", "resources"),
    Index("ix_builds_family", "op", "family", "arch", "triton"),
)

trials = _portable(
    "trials",
    _link("campaign_id", "campaigns"),
    _link("subject_id", "subjects"),
    *_required(BigInteger, "tokens"),
    *_required(Text, "variant", "source", "status", "detail", "stage", "heat", "timing", "cache_policy"),
    *_required(JSON, "config", "samples_us", "errors"),
    Column("latency_us", Float),
)

# `results` holds what a reader without the kernels cannot work out: PyTorch's times, the floor, byte counts.
promotions = _portable(
    "promotions",
    _link("campaign_id", "campaigns"),
    _link("subject_id", "subjects"),
    *_required(JSON, "winners", "barred", "results"),
    _sequence(),
)

# What one import of other engines' files added to one op. Winners follow from all the rows together.
# `samples` are a few of its families, which between them have every name that the op's description must list.
imports = _portable("imports", *_required(Text, "op"), *_required(JSON, "samples"))

# An import's rows for one family, target and toolchain.
import_tables = Table(
    "import_tables",
    metadata,
    Column("id", Integer, primary_key=True),
    _link("import_id", "imports"),
    *_required(BigInteger, "place"),
    *_required(JSON, "content"),
    Index("ix_import_tables_place", "place", "import_id"),
)

overrides = _portable("overrides", *_required(JSON, "content"), _sequence())

# A real engine's steps, stock against tuned, and the channel that they were stored for.
comparisons = _portable("comparisons", *_required(JSON, "content"), _channel())

# A row of the table `kind` counts in a channel from the publication `since`, which is null while it awaits one, up to
# the publication `until`. Of the rows with one `key`, the greatest `sequence` stands; imports add up instead.
memberships = Table(
    "memberships",
    metadata,
    Column("id", Integer, primary_key=True),
    *_required(Text, "channel", "kind", "op", "key"),
    *_required(Integer, "row_id"),
    *_required(BigInteger, "place", "sequence"),
    Column("since", Integer, index=True),
    Column("until", Integer),
    Index("ix_memberships_row", "kind", "row_id"),
    Index("ix_memberships_place", "kind", "place"),
    Index("ix_memberships_sequence", "sequence"),
)

# Snapshots share these. Each is a part of a document, or its ops, compressed and named by its hash.
pieces = Table("pieces", metadata, Column("hash", Text, primary_key=True), *_required(LargeBinary, "content"))

# `manifest` lists the pieces. A snapshot from before them has its whole `document` instead.
snapshots = _table(
    "snapshots",
    *_required(Text, "digest", "document"),
    Column("manifest", LargeBinary),
    Column("fetched_at", DateTime(timezone=True)),
    UniqueConstraint("digest", name="uq_snapshots"),
)

# A channel's last publication names its live snapshot, and `previous` is the one that a rollback from it would restore.
# `basis` is the digest of the shipped data that it was laid over.
publications = _table(
    "publications",
    *_required(Text, "digest", "reason", "kind", "basis"),
    Column("previous", Integer),
    _channel(),
    Index("ix_publications_channel", "channel", "id"),
)

# `key` is a hash of the channel, op, target, toolchain and shape.
usage = Table(
    "usage",
    metadata,
    Column("key", Text, primary_key=True),
    *_required(Text, "op", "target", "toolchain", "shape"),
    *_required(BigInteger, "hits", "misses"),
    *_required(DateTime(timezone=True), "seen_at"),
    _channel(),
)
