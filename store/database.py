"""Opening a database: its URL, its transactions and its schema's revision."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from kernelpick.core.errors import InputError, KernelpickError, show

_BUSY_TIMEOUT_S = 30
_MIGRATIONS = resources.files("kernelpick.migrations")
# Read from the file names, `0001_what.py`, because importing Alembic would slow every command.
REVISIONS = sorted(file.name[:4] for file in _MIGRATIONS.joinpath("versions").iterdir() if file.name[:4].isdigit())
_BAD_FILE = ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")


def parse_url(location: str | os.PathLike[str]) -> sa.URL:
    text = os.fspath(location)
    if "://" not in text:
        return sa.URL.create("sqlite", database=str(Path(text).expanduser().absolute()))
    try:
        return sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        # The text is left out: it may hold a password.
        raise InputError("the database URL cannot be read. Give a file's path, or dialect://user@host/name") from None


def file_of(url: sa.URL) -> Path | None:
    return Path(url.database or "") if url.get_backend_name() == "sqlite" else None


class Database:
    """A database at the current schema. It is created or upgraded if need be; any other is refused untouched."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        url = parse_url(location)
        self._file = file_of(url)
        self.name = str(self._file or url.render_as_string(hide_password=True))
        try:
            if self._file:
                if url.database in (None, "", ":memory:") or self._file.is_dir():
                    raise InputError(f"the database must be a file, and {self.name} is not one. Name a file with --db")
                self._file.parent.mkdir(parents=True, exist_ok=True)
            self._engine = _sqlite_engine(url) if self._file else sa.create_engine(url, pool_pre_ping=True)
        except OSError as error:
            raise InputError(
                f"cannot create the database {self.name}: {error.strerror}. Name another with --db"
            ) from None
        except (ImportError, sa.exc.ArgumentError) as error:
            raise InputError(f"no driver for the database {self.name}: {error}. Install it, or name a file") from None
        try:
            self._prepare_schema()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[sa.Connection]:
        """Commits on leaving. Raises `KernelpickError` for whatever the database objects to."""
        try:
            with self._engine.connect().execution_options(kernelpick_write=write) as connection, connection.begin():
                yield connection
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).strip().partition("\n")[0]
            if getattr(error.orig, "sqlite_errorname", "").startswith(_BAD_FILE):
                fix = "Check its permissions, restore it from a backup, or name another with --db"
                raise InputError(f"cannot use the database {self.name}: {cause}. {fix}") from None
            raise KernelpickError(f"the database {self.name} failed: {cause}") from None

    def _prepare_schema(self) -> None:
        with self.transaction(write=False) as connection:
            if self._is_current(connection):
                return
        from alembic import command
        from alembic.config import Config

        with self.transaction(write=True) as connection:
            if not self._is_current(connection):  # Another process may have done it meanwhile.
                config = Config(attributes={"connection": connection})
                config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
                command.upgrade(config, "head")

    def _is_current(self, connection: sa.Connection) -> bool:
        tables = sa.inspect(connection).get_table_names()
        revision = "alembic_version" in tables and connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
        if revision and revision not in REVISIONS:
            raise InputError(
                f"the database {self.name} has schema {show(revision)}, newer than this release knows "
                f"({REVISIONS[-1]}). It was left untouched. Upgrade kernelpick, or name another with --db"
            )
        if tables and not revision:
            raise InputError(
                f"{self.name} is another program's database, and was left untouched. Name another with --db"
            )
        return revision == REVISIONS[-1]


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    # The default journal, not WAL: one file to copy, and no shared memory, which network filesystems lack.
    engine = sa.create_engine(url, connect_args={"timeout": _BUSY_TIMEOUT_S, "isolation_level": None})

    @sa.event.listens_for(engine, "connect")
    def check_links(connection: Any, _record: Any) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        # A writer takes the lock at once. SQLite will not wait for one that upgrades from reading.
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE" if connection.get_execution_options()["kernelpick_write"] else "BEGIN"
        )

    return engine
