"""Everything that is asked of the database or written to it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Self

import sqlalchemy as sa

from kernelpick.core.errors import InputError
from kernelpick.core.snapshot import Snapshot, shipped
from kernelpick.core.spec import OpSpec
from kernelpick.core.trial import Build, Trial
from kernelpick.core.values import canonical_json, content_hash
from kernelpick.core.winners import Promotion, Subject
from kernelpick.store import rows, tables
from kernelpick.store.database import Database, file_of, parse_url


class Store:
    """A kernelpick database, at a file's path or an SQLAlchemy URL. It is created on first use."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._database = Database(location)
        self.name = self._database.name

    @classmethod
    def if_present(cls, location: str | os.PathLike[str]) -> Self | None:
        """For readers, which have no reason to create a file."""
        file = file_of(parse_url(location))
        return cls(location) if file is None or os.path.exists(file) else None  # noqa: PTH110 - Path's can raise.

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, query: sa.Executable) -> Sequence[sa.RowMapping]:
        with self._database.transaction(write=False) as connection:
            return connection.execute(query).mappings().all()

    # Campaigns

    def begin_campaign(
        self, definition: Mapping[str, Any], target: str, toolchain: Mapping[str, str], specs: Iterable[OpSpec]
    ) -> int:
        """Records a run, and the descriptions of its ops where they are new."""
        with self._database.transaction(write=True) as connection:
            known = _ops(connection)
            for spec in specs:
                description = json.loads(canonical_json(spec.to_dict()))
                if spec.name not in known or content_hash(known[spec.name].to_dict()) != content_hash(description):
                    row = {"name": spec.name, "shipped": _shipped_hash(spec.name), "description": description}
                    connection.execute(tables.ops.insert().values(row))
            row = {"name": definition["name"], "target": target, "toolchain": toolchain, "definition": definition}
            insert = tables.campaigns.insert().values(status="running", **row).returning(tables.campaigns.c.id)
            return int(connection.execute(insert).scalar_one())

    def end_campaign(self, campaign: int, status: str) -> None:
        with self._database.transaction(write=True) as connection:
            change = tables.campaigns.update().where(tables.campaigns.c.id == campaign)
            connection.execute(change.values(status=status, finished_at=tables.now()))

    def campaigns(self, limit: int = 100) -> list[dict[str, Any]]:
        """The latest runs, newest first, each with its trials counted by status."""
        runs = self._read(sa.select(tables.campaigns).order_by(tables.campaigns.c.id.desc()).limit(limit))
        trial = tables.trials.c
        counts: dict[int, dict[str, int]] = {run["id"]: {} for run in runs}
        tally = sa.select(trial.campaign_id, trial.status, sa.func.count().label("n"))
        for row in self._read(tally.where(trial.campaign_id.in_(counts)).group_by(trial.campaign_id, trial.status)):
            counts[row["campaign_id"]][row["status"]] = row["n"]
        return [
            {name: run[name] for name in ("id", "name", "target", "toolchain", "status")}
            | {"started_at": _iso(run["created_at"]), "finished_at": _iso(run["finished_at"])}
            | {"trials": counts[run["id"]]}
            for run in runs
        ]

    # Builds and trials

    def add_builds(self, subject: Subject, builds: Sequence[Build]) -> None:
        if builds:
            with self._database.transaction(write=True) as connection:
                key = rows.build_key(subject)
                connection.execute(tables.builds.insert(), [key | rows.build_row(build) for build in builds])

    def builds(self, subject: Subject) -> list[Build]:
        """Oldest first, for the subject's architecture and Triton version."""
        query = sa.select(tables.builds).filter_by(**rows.build_key(subject)).order_by(tables.builds.c.id)
        return [rows.build_from(row) for row in self._read(query)]

    def add_trials(self, campaign: int, subject: Subject, trials: Sequence[Trial]) -> None:
        if trials:
            with self._database.transaction(write=True) as connection:
                links = {"campaign_id": campaign, "subject_id": _subject_id(connection, subject)}
                connection.execute(tables.trials.insert(), [links | rows.trial_row(trial) for trial in trials])

    def trials(self, subject: Subject) -> list[Trial]:
        """Oldest first."""
        query = sa.select(tables.trials).join(tables.subjects).filter_by(**rows.subject_row(subject))
        return [rows.trial_from(row) for row in self._read(query.order_by(tables.trials.c.id))]

    def subjects(self, op: str) -> list[Subject]:
        query = sa.select(tables.subjects).filter_by(op=op).order_by(tables.subjects.c.id)
        return [rows.subject_from(row) for row in self._read(query)]

    # Promotions and snapshots

    def promote(self, campaign: int, promotion: Promotion, results: Mapping[str, Any]) -> None:
        with self._database.transaction(write=True) as connection:
            links = {"campaign_id": campaign, "subject_id": _subject_id(connection, promotion.subject)}
            connection.execute(
                tables.promotions.insert().values(results=results, **links, **rows.promotion_row(promotion))
            )

    def promotion(self, subject: Subject) -> Promotion | None:
        """The subject's latest promotion."""
        with self._database.transaction(write=False) as connection:
            return next(iter(_promotions(connection, **rows.subject_row(subject))), None)

    def compose(self) -> Snapshot:
        """The database laid over the shipped data: what `publish` would make live."""
        with self._database.transaction(write=False) as connection:
            return _compose(connection)

    def publish(self, reason: str) -> Snapshot:
        with self._database.transaction(write=True) as connection:
            snapshot = _compose(connection)
            if connection.scalar(sa.select(tables.snapshots.c.id).filter_by(digest=snapshot.digest)) is None:
                document = snapshot.to_json()
                # What no reader could load must not go live.
                Snapshot.from_json(document, f"what {self.name} would publish")
                connection.execute(tables.snapshots.insert().values(digest=snapshot.digest, document=document))
            if connection.scalar(_LIVE_DIGEST) != snapshot.digest:
                connection.execute(tables.publications.insert().values(digest=snapshot.digest, reason=reason))
            return snapshot

    def live_digest(self) -> str:
        published = self._read(_LIVE_DIGEST)
        return str(published[0]["digest"]) if published else shipped().digest

    def live_snapshot(self) -> Snapshot:
        """The last one published, or the shipped one before any is."""
        digest = self.live_digest()
        if snapshot := self.snapshot(digest):
            return snapshot
        raise InputError(f"{self.name} has lost its live snapshot, {digest[:12]}. Run `kernelpick snapshot publish`")

    def snapshot(self, digest: str) -> Snapshot | None:
        for row in self._read(sa.select(tables.snapshots.c.document).filter_by(digest=digest)):
            return Snapshot.from_json(row["document"], f"snapshot {digest[:12]} in {self.name}")
        return shipped() if digest == shipped().digest else None


_LIVE_DIGEST = sa.select(tables.publications.c.digest).order_by(tables.publications.c.id.desc()).limit(1)


def _iso(moment: datetime | None) -> str | None:
    # SQLite gives back the UTC time that it was given, without the zone.
    if moment is None:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat(timespec="seconds")


def _subject_id(connection: sa.Connection, subject: Subject) -> int:
    row = rows.subject_row(subject)
    found = connection.scalar(sa.select(tables.subjects.c.id).filter_by(**row))
    return int(
        found or connection.execute(tables.subjects.insert().values(row).returning(tables.subjects.c.id)).scalar_one()
    )


def _shipped_hash(op: str) -> str:
    return content_hash(shipped().ops[op].to_dict()) if op in shipped().ops else ""


def _ops(connection: sa.Connection) -> dict[str, OpSpec]:
    """A recorded description stands until the package's own changes."""
    latest = sa.select(sa.func.max(tables.ops.c.id)).group_by(tables.ops.c.name)
    recorded = connection.execute(sa.select(tables.ops).where(tables.ops.c.id.in_(latest))).mappings()
    return shipped().ops | {
        row["name"]: OpSpec.from_dict(row["description"])
        for row in recorded
        if row["shipped"] == _shipped_hash(row["name"])
    }


def _promotions(connection: sa.Connection, **match: str) -> list[Promotion]:
    """Each subject's latest promotion, newest first."""
    promotion, subject = tables.promotions.c, tables.subjects.c
    latest = sa.select(sa.func.max(promotion.id)).group_by(promotion.subject_id)
    query = (
        sa.select(promotion.winners, promotion.barred, subject.op, subject.family, subject.target, subject.toolchain)
        .join_from(tables.promotions, tables.subjects)
        .where(promotion.id.in_(latest), *(subject[name] == value for name, value in match.items()))
        .order_by(promotion.id.desc())
    )
    return [rows.promotion_from(row) for row in connection.execute(query).mappings()]


def _compose(connection: sa.Connection) -> Snapshot:
    return Snapshot(_ops(connection).values(), [*_promotions(connection), *shipped().promotions], shipped().compiled)
