"""Opening a database: its URL, its transactions and its schema's revision."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import sqlalchemy as sa

from kernelpick.core.errors import InputError, KernelpickError, show
from kernelpick.store.tables import metadata

_BUSY_TIMEOUT_S = 30
_MIGRATIONS = resources.files("kernelpick.migrations")
# Read from the file names, `0001_what.py`, because importing Alembic would slow every command.
REVISIONS = sorted(file.name[:4] for file in _MIGRATIONS.joinpath("versions").iterdir() if file.name[:4].isdigit())
_BAD_FILE = ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")
_RESTORE = "Restore it from a backup, or name another with --db"
# Other programs use Alembic too, and number their revisions alike. Every revision of ours has these tables.
_LANDMARKS = {"subjects", "promotions"}


def parse_url(location: str | os.PathLike[str]) -> sa.URL:
    text = os.fspath(location)
    if "://" not in text:
        path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path's raises for an unknown user.
        return sa.URL.create("sqlite", database=str(path.absolute()))
    try:
        return sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        # The text is left out: it may hold a password.
        raise InputError("the database URL cannot be read. Give a file's path, or dialect://user@host/name") from None


def file_of(url: sa.URL) -> Path | None:
    if url.get_backend_name() != "sqlite":
        return None
    name = url.database or ""
    # SQLite's own URIs, as in sqlite:///file:tuned.db?mode=ro&uri=true.
    return Path(unquote(urlsplit(name).path) if name.startswith("file:") and "uri" in url.query else name)


class Database:
    """A database at the current schema. It is created or upgraded if need be; any other is refused untouched."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        url = parse_url(location)
        self._file = file_of(url)
        self.name = str(self._file or url.difference_update_query(["password"]).render_as_string(hide_password=True))
        try:
            if self._file:
                if url.database in (None, "", ":memory:") or self._file.is_dir():
                    raise InputError(f"the database must be a file, and {self.name} is not one. Name a file with --db")
                self._file.parent.mkdir(parents=True, exist_ok=True)
            self._engine = _sqlite_engine(url) if self._file else sa.create_engine(url, pool_pre_ping=True)
        except OSError as error:
            cause = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"cannot create the database {self.name}: {cause}. Name another with --db") from None
        except (ImportError, sa.exc.NoSuchModuleError) as error:
            raise InputError(f"no driver for the database {self.name}: {error}. Install it, or name a file") from None
        except InputError:
            raise
        except (sa.exc.ArgumentError, ValueError):
            raise InputError(
                f"the URL of the database {self.name} has a part that its driver does not take. "
                "Give a file's path, sqlite:///PATH or dialect://user@host/name"
            ) from None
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
        except json.JSONDecodeError as error:
            raise InputError(f"the database {self.name} has a damaged row ({error}). {_RESTORE}") from None

    def _prepare_schema(self) -> None:
        with self.transaction(write=False) as connection:
            if self._is_current(connection):
                return
        from kernelpick.store import migrate

        with self.transaction(write=True) as connection:
            if not self._is_current(connection):  # Another process may have done it meanwhile.
                migrate.upgrade(connection, str(_MIGRATIONS))

    def _is_current(self, connection: sa.Connection) -> bool:
        inspector = sa.inspect(connection)
        tables = {*inspector.get_table_names(), *inspector.get_view_names()}
        revision = "alembic_version" in tables and connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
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


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    # The default journal, not WAL: one file to copy, and no shared memory, which network filesystems lack.
    # No pool: a connection that was kept would go on reading a file that has since been replaced.
    engine = sa.create_engine(
        url, poolclass=sa.NullPool, connect_args={"timeout": _BUSY_TIMEOUT_S, "isolation_level": None}
    )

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
