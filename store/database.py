"""Opening a database: its transactions, their retries and its schema's revision."""

from __future__ import annotations

import json
import logging
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from typing import TypeVar

import sqlalchemy as sa

from kernelpick.core.errors import InputError, show
from kernelpick.store import backends
from kernelpick.store.backends import Access, Unreachable
from kernelpick.store.location import FORMS, file_of, name_of, parse_url
from kernelpick.store.tables import metadata

T = TypeVar("T")

_MIGRATIONS = resources.files("kernelpick.migrations")
# Read from the file names, `0001_what.py`, because importing Alembic would slow every command.
REVISIONS = sorted(file.name[:4] for file in _MIGRATIONS.joinpath("versions").iterdir() if file.name[:4].isdigit())
_RESTORE = "Restore it from a backup, or name another with --db"
# Other programs use Alembic too, and number their revisions alike. Every revision of ours has these tables.
_LANDMARKS = {"subjects", "promotions"}
_VERSION = sa.Table("alembic_version", sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True))
_RETRY_S = 0.25
_log = logging.getLogger("kernelpick")


class Database:
    """A database at the current schema. It is created or upgraded if need be; any other is refused untouched."""

    def __init__(self, location: str | os.PathLike[str], patience_s: float) -> None:
        url = parse_url(location)
        self.name = name_of(url)
        self._patience_s = patience_s
        self._down_since: float | None = None
        try:
            self._engine = self._create_engine(url)
        except OSError as error:
            cause = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"cannot create the database {self.name}: {cause}. Name another with --db") from None
        except (ImportError, sa.exc.NoSuchModuleError):
            fix = FORMS if file_of(url) else "Install the extra: pip install 'kernelpick[postgres]'"
            raise InputError(f"no driver for the database {self.name}. {fix}") from None
        except InputError:
            raise
        except (sa.exc.ArgumentError, ValueError):
            raise InputError(
                f"the URL of the database {self.name} has a part that its driver does not take. {FORMS}"
            ) from None
        try:
            self._prepare_schema()
        except BaseException:
            self.close()
            raise

    def _create_engine(self, url: sa.URL) -> sa.Engine:
        if url.get_backend_name() == "postgresql":
            return backends.postgres_engine(url)
        if (file := file_of(url)) is None:
            raise InputError(f"no driver for the database {self.name}. {FORMS}")
        if url.database in (None, "", ":memory:") or file.is_dir():
            raise InputError(f"the database must be a file, and {self.name} is not one. Name a file with --db")
        file.parent.mkdir(parents=True, exist_ok=True)
        return backends.sqlite_engine(url)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self, access: Access) -> Iterator[sa.Connection]:
        """Commits on leaving. Raises `KernelpickError` for whatever the database objects to."""
        try:
            with self._engine.connect() as connection, connection.begin():
                backends.begin(connection, access)
                yield connection
        except sa.exc.DBAPIError as error:
            raise backends.explain(error, self.name) from None
        except (json.JSONDecodeError, zlib.error) as error:
            raise InputError(f"the database {self.name} has a damaged row ({error}). {_RESTORE}") from None
        self._down_since = None

    def compact(self) -> None:
        try:
            with self._engine.connect() as connection:
                backends.compact(connection)
        except sa.exc.DBAPIError as error:
            raise backends.explain(error, self.name) from None

    def persist(self, access: Access, work: Callable[[sa.Connection], T]) -> T:
        """Runs `work` in a transaction, and waits out a restart of the server.

        A commit may succeed though its answer is lost, so doing `work` twice must equal doing it once.
        The patience is for the outage, not for each call, so that a caller's cleaning up does not wait anew.
        """
        while True:
            try:
                with self.transaction(access) as connection:
                    return work(connection)
            except Unreachable:
                if (since := self._down_since) is None:
                    since = self._down_since = time.monotonic()
                    _log.warning("lost the database %s; trying again for %g s", self.name, self._patience_s)
                if time.monotonic() - since >= self._patience_s:
                    raise
            time.sleep(_RETRY_S)

    def _prepare_schema(self) -> None:
        with self.transaction(Access.READ) as connection:
            if self._is_current(connection):
                return
        with self.transaction(Access.HISTORY) as connection:
            if self._is_current(connection):  # Another process has done it meanwhile.
                return
            if sa.inspect(connection).get_table_names():
                from kernelpick.store import migrate

                migrate.upgrade(connection, str(_MIGRATIONS))
            else:  # Several times quicker than going through every revision.
                metadata.create_all(connection, checkfirst=False)
                _VERSION.create(connection)
                connection.execute(_VERSION.insert().values(version_num=REVISIONS[-1]))

    def _is_current(self, connection: sa.Connection) -> bool:
        inspector = sa.inspect(connection)
        tables = {*inspector.get_table_names(), *inspector.get_view_names()}
        revision = "alembic_version" in tables and connection.scalar(sa.select(_VERSION))
        if (tables and not revision) or (tables - {"alembic_version"} and not tables & _LANDMARKS):
            raise InputError(
                f"{self.name} is another program's database, and was left untouched. Name another with --db"
            )
        if revision and revision not in REVISIONS:
            raise InputError(
                f"the database {self.name} has schema {show(revision)}, newer than this release knows "
                f"({REVISIONS[-1]}). It was left untouched. Upgrade kernelpick, or name another with --db"
            )
        if revision == REVISIONS[-1] and (lost := sorted(metadata.tables.keys() - tables)):
            raise InputError(f"the database {self.name} is damaged: it has no table {lost[0]}. {_RESTORE}")
        return revision == REVISIONS[-1]
