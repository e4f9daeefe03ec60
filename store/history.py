"""A channel's publications: what is live, and what was."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from kernelpick.core.errors import InputError, show
from kernelpick.core.snapshot.channels import STABLE, unknown_channel
from kernelpick.core.snapshot.document import shipped
from kernelpick.store import tables
from kernelpick.store.encoding import iso

SHIPPED = "shipped with kernelpick"
SEE_LIST = "`kernelpick snapshot list` shows them"
_ROW = tables.publications.c
_ALL = sa.select(_ROW.id, _ROW.digest, _ROW.kind, _ROW.reason, _ROW.created_at, _ROW.previous, _ROW.basis)
_PREFIX = re.compile(r"[0-9a-f]{4,64}")


@dataclass(frozen=True)
class Publication:
    """One change of a channel's live snapshot.

    Attributes:
        kind: `shipped`, `publish`, `promote` or `rollback`; `override` for a force, a forbid or their undoing; and
            `follow` where a channel took up stable's snapshot.
        previous: The id of the one that a rollback from this one would restore.
    """

    id: int
    digest: str
    kind: str
    reason: str
    published_at: str | None
    previous: int | None
    basis: str = ""


def unpublished() -> list[Publication]:
    """The history of a database that has published nothing."""
    return [Publication(0, shipped().digest, "shipped", SHIPPED, None, None)]


def _read(connection: sa.Connection, query: sa.Executable) -> list[Publication]:
    return [
        Publication(id_, digest, kind, reason, iso(at), previous or (0 if kind == "publish" else previous), basis)
        for id_, digest, kind, reason, at, previous, basis in connection.execute(query)
    ]


def entries(connection: sa.Connection, channel: str) -> list[Publication]:
    found = _read(connection, _ALL.filter_by(channel=channel).order_by(_ROW.id))
    if channel != STABLE:
        return found or [live(connection, channel)]
    # A database from before rollbacks did not record the shipped snapshot that it began with.
    return found if found and found[0].kind == "shipped" else [*unpublished(), *found]


def latest(connection: sa.Connection, channel: str) -> Publication | None:
    return next(iter(_read(connection, _ALL.filter_by(channel=channel).order_by(_ROW.id.desc()).limit(1))), None)


def live(connection: sa.Connection, channel: str) -> Publication:
    if found := latest(connection, channel):
        return found
    if channel != STABLE:
        raise unknown_channel(channel, channels(connection))
    return unpublished()[0]


def channels(connection: sa.Connection) -> dict[str, str]:
    """Each one's live digest, stable's first."""
    last = _ROW.id.in_(sa.select(sa.func.max(_ROW.id)).group_by(_ROW.channel))
    found = {row.channel: row.digest for row in connection.execute(sa.select(_ROW.channel, _ROW.digest).where(last))}
    return {STABLE: found.get(STABLE) or shipped().digest, **dict(sorted(found.items()))}


def lineage(history: Sequence[Publication]) -> Iterator[Publication]:
    """The live entry, then those that one rollback after another would restore."""
    by_id = {entry.id: entry for entry in history}
    entry: Publication | None = history[-1]
    while entry:
        yield entry
        entry = None if entry.previous is None else by_id.get(entry.previous)


def previous(history: Sequence[Publication]) -> Publication | None:
    return next((entry for entry in lineage(history) if entry.digest != history[-1].digest), None)


def find(history: Sequence[Publication], prefix: str) -> Publication:
    """The entry with this digest: the nearest behind the live one, else the latest that published it."""
    start = prefix.strip().lower()
    if not _PREFIX.fullmatch(start):
        raise InputError(f"{show(prefix)} is not a digest. Give its first 4 or more hex digits; {SEE_LIST}")
    others = sorted(history, key=lambda entry: (entry.kind in ("rollback", "follow"), -entry.id))
    matches = [entry for entry in (*lineage(history), *others) if entry.digest.startswith(start)]
    if not matches:
        raise InputError(f"no snapshot's digest starts with {show(prefix)}. {SEE_LIST}")
    if len(digests := sorted({entry.digest[:16] for entry in matches})) > 1:
        raise InputError(f"{show(prefix)} starts several digests: {', '.join(digests)}. Give more digits")
    return matches[0]
