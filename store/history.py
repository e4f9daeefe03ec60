"""Publications: what is live, what was, and going back."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from kernelpick.core.errors import InputError, show
from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.core.snapshot.winners import Subject
from kernelpick.store import standing, tables
from kernelpick.store.encoding import iso

_ENTRY = tables.publications.c
_SHIPPED = "shipped with kernelpick"
_PREFIX = re.compile(r"[0-9a-f]{4,64}")
_SEE_LIST = "`kernelpick snapshot list` shows them"


@dataclass(frozen=True)
class Entry:
    """One change of the live snapshot. `kind` is `shipped`, `publish` or `rollback`.

    `previous` is the id of the entry that a rollback from this one would restore.
    """

    id: int
    digest: str
    kind: str
    reason: str
    published_at: str | None
    previous: int | None


def unpublished() -> list[Entry]:
    """The history of a database that has published nothing."""
    return [Entry(0, shipped().digest, "shipped", _SHIPPED, None, None)]


def entries(connection: sa.Connection) -> list[Entry]:
    query = sa.select(_ENTRY.id, _ENTRY.digest, _ENTRY.kind, _ENTRY.reason, _ENTRY.created_at, _ENTRY.previous)
    found = [
        Entry(id_, digest, kind, reason, iso(at), previous or (0 if kind == "publish" else previous))
        for id_, digest, kind, reason, at, previous in connection.execute(query.order_by(_ENTRY.id))
    ]
    # A database from before rollbacks did not record the shipped snapshot that it began with.
    return found if found and found[0].kind == "shipped" else [*unpublished(), *found]


def lineage(history: Sequence[Entry]) -> Iterator[Entry]:
    """The live entry, then those that one rollback after another would restore."""
    by_id = {entry.id: entry for entry in history}
    entry: Entry | None = history[-1]
    while entry:
        yield entry
        entry = None if entry.previous is None else by_id.get(entry.previous)


def previous(history: Sequence[Entry]) -> Entry | None:
    return next((entry for entry in lineage(history) if entry.digest != history[-1].digest), None)


def find(history: Sequence[Entry], prefix: str) -> Entry:
    """The entry with this digest: the nearest behind the live one, else the latest that published it."""
    start = prefix.strip().lower()
    if not _PREFIX.fullmatch(start):
        raise InputError(f"{show(prefix)} is not a digest. Give its first 4 or more hex digits; {_SEE_LIST}")
    others = sorted(history, key=lambda entry: (entry.kind == "rollback", -entry.id))
    matches = [entry for entry in (*lineage(history), *others) if entry.digest.startswith(start)]
    if not matches:
        raise InputError(f"no snapshot's digest starts with {show(prefix)}. {_SEE_LIST}")
    if len(digests := sorted({entry.digest[:16] for entry in matches})) > 1:
        raise InputError(f"{show(prefix)} starts several digests: {', '.join(digests)}. Give more digits")
    return matches[0]


def live_digest(connection: sa.Connection) -> str:
    return str(connection.scalar(sa.select(_ENTRY.digest).order_by(_ENTRY.id.desc()).limit(1)) or shipped().digest)


def document(connection: sa.Connection, digest: str) -> str | None:
    return connection.execute(sa.select(tables.snapshots.c.document).filter_by(digest=digest)).scalar_one_or_none()


def load(text: str | None, digest: str, name: str) -> Snapshot | None:
    if text is not None:
        return Snapshot.from_json(text, f"snapshot {digest[:12]} in {name}")
    return shipped() if digest == shipped().digest else None


def _keep(connection: sa.Connection, snapshot: Snapshot, name: str) -> None:
    if connection.scalar(sa.select(tables.snapshots.c.id).filter_by(digest=snapshot.digest)) is None:
        text = snapshot.to_json()
        # What no reader could load must not go live.
        Snapshot.from_json(text, f"what {name} would publish")
        connection.execute(tables.snapshots.insert().values(digest=snapshot.digest, document=text))


def _enter(connection: sa.Connection, **row: Any) -> int:
    insert = tables.publications.insert().values({"members": {}, "withdrawn": {}} | row)
    return int(connection.execute(insert.returning(_ENTRY.id)).scalar_one())


def _members(connection: sa.Connection, entry: Entry) -> standing.Members:
    return connection.scalar(sa.select(_ENTRY.members).filter_by(id=entry.id)) or {}


def live_members(connection: sa.Connection) -> standing.Members:
    return connection.scalar(sa.select(_ENTRY.members).order_by(_ENTRY.id.desc()).limit(1)) or {}


def publish(connection: sa.Connection, reason: str, name: str) -> Snapshot:
    snapshot, members = standing.compose(connection)
    _keep(connection, snapshot, name)
    if (live := connection.scalar(sa.select(sa.func.max(_ENTRY.id)))) is None:
        # Kept, so that its answers can be restored after the package has been upgraded.
        _keep(connection, shipped(), name)
        live = _enter(connection, digest=shipped().digest, kind="shipped", reason=_SHIPPED)
    if live_digest(connection) != snapshot.digest:
        _enter(connection, digest=snapshot.digest, kind="publish", reason=reason, members=members, previous=live)
    return snapshot


def rollback(connection: sa.Connection, prefix: str | None, name: str) -> tuple[Entry, Entry]:
    history = entries(connection)
    live = history[-1]
    wanted = previous(history) if prefix is None else find(history, prefix)
    if wanted is None:
        raise InputError(
            f"nothing came before the live snapshot, {live.digest[:12]}. To go to another, give its digest; {_SEE_LIST}"
        )
    if wanted.digest == live.digest:
        return live, live
    if (snapshot := load(document(connection, wanted.digest), wanted.digest, name)) is None:
        raise InputError(f"{name} has lost snapshot {wanted.digest[:12]}. Give another's digest; {_SEE_LIST}")
    _keep(connection, snapshot, name)
    members = _members(connection, wanted)
    digests = [entry.digest for entry in history]
    goes_back = wanted in lineage(history) or digests.index(wanted.digest) < digests.index(live.digest)
    _enter(
        connection,
        digest=wanted.digest,
        kind="rollback",
        reason=f"in place of {live.digest[:12]}",
        members=members,
        withdrawn=standing.withdrawals(connection, _members(connection, live), members),
        # After going back, the next rollback goes further back. After going forward, it undoes that.
        previous=wanted.previous if goes_back else live.id,
    )
    return live, entries(connection)[-1]


def results(connection: sa.Connection, subject: Subject) -> list[dict[str, Any]]:
    query = sa.select(tables.promotions.c.results).where(standing.of_subject(subject))
    return list(connection.scalars(query.order_by(tables.promotions.c.sequence)))
