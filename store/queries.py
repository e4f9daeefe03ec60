"""Everything that is asked of the database or written to it, each in its own transaction."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, Self

import sqlalchemy as sa

from kernelpick.core.errors import InputError
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.imported.rows import ImportedRow
from kernelpick.core.snapshot.trial import Build, Trial
from kernelpick.core.snapshot.winners import Promotion, Subject
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.usage.counts import Usage
from kernelpick.store import bundle, history, imports, progress, records, rows, standing, tables, transfer, usage
from kernelpick.store.backends import Access
from kernelpick.store.bundle import Bundle
from kernelpick.store.database import Database
from kernelpick.store.history import Entry
from kernelpick.store.location import file_of, parse_url
from kernelpick.store.progress import Family, Outcome, Progress
from kernelpick.store.transfer import ImportReport

PATIENCE_S = 60.0


class Store:
    """A kernelpick database, at a file's path or an SQLAlchemy URL. It is created on first use.

    What a tuner calls waits up to `patience_s` for a PostgreSQL server that has gone away. What a server calls
    (`live_digest`, `live_snapshot`, `snapshot`, `history`, `campaigns`, `add_usage`) fails at once, as does opening.
    """

    def __init__(self, location: str | os.PathLike[str], patience_s: float = PATIENCE_S) -> None:
        self._database = Database(location, patience_s)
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

    # Campaigns

    def begin_campaign(
        self, definition: Mapping[str, Any], target: str, toolchain: Mapping[str, str], specs: Iterable[OpSpec]
    ) -> int:
        """Records a run, and the descriptions of its ops where they are new."""
        specs = list(specs)
        run = {"name": definition["name"], "target": target, "toolchain": toolchain, "definition": definition}
        row = records.stamped(run | {"status": "running"})

        def write(connection: sa.Connection) -> int:
            for spec in specs:
                standing.describe(connection, spec)
            return records.find_or_add(connection, tables.campaigns, row, "uid")

        return self._database.persist(Access.HISTORY, write)

    def end_campaign(self, campaign: int, status: str) -> None:
        change = tables.campaigns.update().filter_by(id=campaign).values(status=status, finished_at=tables.now())
        self._database.persist(Access.APPEND, lambda connection: connection.execute(change))

    def campaigns(self, limit: int = 100) -> list[dict[str, Any]]:
        """The latest runs, newest first, each with its trials counted by status."""
        with self._database.transaction(Access.READ) as connection:
            return records.campaigns(connection, limit)

    def progress(self, run: int | str | None = None) -> Progress | None:
        """A run by its id, or the latest of that name, or the latest of all."""
        with self._database.transaction(Access.READ) as connection:
            return progress.read(connection, run)

    def outcomes(self, run: Progress, family: Family) -> list[Outcome]:
        with self._database.transaction(Access.READ) as connection:
            return progress.outcomes(connection, run, family)

    # Builds and trials

    def add_builds(self, subject: Subject, builds: Sequence[Build]) -> None:
        if new := [records.stamped(rows.build_key(subject) | rows.build_row(build)) for build in builds]:
            self._database.persist(Access.APPEND, lambda connection: records.append(connection, tables.builds, new))

    def builds(self, subject: Subject) -> list[Build]:
        """Oldest first, for the subject's architecture and Triton version."""
        return self._database.persist(Access.READ, lambda connection: records.builds(connection, subject))

    def add_trials(self, campaign: int, subject: Subject, trials: Sequence[Trial]) -> None:
        new = [records.stamped(rows.trial_row(trial)) for trial in trials]

        def write(connection: sa.Connection) -> None:
            links = {"campaign_id": campaign, "subject_id": records.subject_id(connection, subject)}
            records.append(connection, tables.trials, [row | links for row in new])

        if new:
            self._database.persist(Access.APPEND, write)

    def trials(self, subject: Subject) -> list[Trial]:
        """Oldest first."""
        return self._database.persist(Access.READ, lambda connection: records.trials(connection, subject))

    def subjects(self, op: str) -> list[Subject]:
        return self._database.persist(Access.READ, lambda connection: records.subjects(connection, op))

    # Promotions

    def promote(
        self,
        campaign: int,
        promotion: Promotion,
        results: Mapping[str, Any],
        replacing: Promotion | EllipsisType | None = ...,
    ) -> bool:
        """With `replacing`, only if that is what `promotion` still gives for the subject. Says whether it promoted."""
        row = records.stamped(rows.promotion_row(promotion) | {"campaign_id": campaign, "results": results})

        def write(connection: sa.Connection) -> bool:
            if replacing is not ... and (current := standing.promotion(connection, promotion.subject)) != replacing:
                return current == promotion  # As after a commit whose answer was lost.
            row["subject_id"] = records.subject_id(connection, promotion.subject)
            row["sequence"] = standing.next_sequence(connection, tables.promotions)
            records.append(connection, tables.promotions, [row])
            return True

        return self._database.persist(Access.HISTORY, write)

    def promotion(self, subject: Subject) -> Promotion | None:
        """The subject's latest promotion that no rollback has withdrawn."""
        return self._database.persist(Access.READ, lambda connection: standing.promotion(connection, subject))

    def results(self, subject: Subject) -> list[dict[str, Any]]:
        """What was stored with each of the subject's promotions, withdrawn or not, oldest first."""
        return self._database.persist(Access.READ, lambda connection: history.results(connection, subject))

    def held_back(self) -> set[Subject]:
        """The subjects whose latest promotion a rollback withdrew."""
        return self._database.persist(Access.READ, standing.held_back)

    # Snapshots

    def compose(self) -> Snapshot:
        """The database laid over the shipped data: what `publish` would make live."""
        return self._database.persist(Access.READ, standing.compose)[0]

    def publish(self, reason: str) -> Snapshot:
        return self._database.persist(Access.HISTORY, lambda connection: history.publish(connection, reason, self.name))

    def rollback(self, digest: str | None = None) -> tuple[Entry, Entry]:
        """Makes the previous snapshot live, or the one whose digest starts so, and withdraws what it replaces.

        Returns the entry that was live and the one that is.
        """
        with self._database.transaction(Access.HISTORY) as connection:
            return history.rollback(connection, digest, self.name)

    def history(self) -> list[Entry]:
        """From the shipped snapshot to the live one."""
        with self._database.transaction(Access.READ) as connection:
            return history.entries(connection)

    def live_digest(self) -> str:
        with self._database.transaction(Access.READ) as connection:
            return history.live_digest(connection)

    def live_snapshot(self) -> Snapshot:
        """The last one published, or the shipped one before any is."""
        digest = self.live_digest()
        if snapshot := self.snapshot(digest):
            return snapshot
        raise InputError(f"{self.name} has lost its live snapshot, {digest[:12]}. Run `kernelpick snapshot publish`")

    def snapshot(self, digest: str) -> Snapshot | None:
        with self._database.transaction(Access.READ) as connection:
            document = history.document(connection, digest)
        return history.load(document, digest, self.name)

    # Bundles and other engines' rows

    def export_bundle(self, with_trials: bool = True) -> tuple[str, dict[str, int]]:
        """The bundle's text, and its records counted by kind."""
        content = self._database.persist(Access.READ, lambda connection: transfer.gather(connection, with_trials))
        text = bundle.write(content)
        # Better refused here than at the far end of a journey.
        checked = bundle.read(text.encode(), f"what {self.name} would export")
        return text, {kind: len(each) for kind, each in checked.records.items() if each or kind != "imports"}

    def imported_rows(self) -> list[ImportedRow]:
        """Those that the live snapshot was composed of, the losers of conflicts included."""
        with self._database.transaction(Access.READ) as connection:
            published = history.live_members(connection).get(tables.imports.name, ())
            return imports.live_rows(connection, published, standing.import_ids(connection))

    def import_bundles(
        self, bundles: Sequence[Bundle], publish_as: str | None = None, imported: Sequence[ImportedRow] = ()
    ) -> ImportReport:
        """All of them or nothing. With `publish_as`, publishes in the same transaction and gives that as the reason."""
        report = ImportReport()
        with self._database.transaction(Access.HISTORY) as connection:
            for each in bundles:
                transfer.merge(connection, each, report)
            if imported:
                report.verdicts = imports.add(connection, standing.import_ids(connection), imported)
            if publish_as is not None:
                report.snapshot = history.publish(connection, publish_as, self.name).digest
        return report

    # Usage

    def add_usage(self, usages: Sequence[Usage]) -> int:
        """Adds to each key's counts, which stop at `MAX_COUNT`. Returns how many keys were dropped to make room."""
        if not usages:
            return 0
        with self._database.transaction(Access.USAGE) as connection:
            return usage.add(connection, usages)

    def busiest_usage(self, limit: int) -> list[Usage]:
        with self._database.transaction(Access.READ) as connection:
            return usage.busiest(connection, limit)

    def usage(self, target: str | None = None) -> list[Usage]:
        """Most misses first. `target` is a canonical name."""
        return self._database.persist(Access.READ, lambda connection: usage.read(connection, target))
