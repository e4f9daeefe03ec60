"""All that differs between SQLite and PostgreSQL: connecting, locking, upserts and errors."""

from __future__ import annotations

import enum
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.store import encoding

_LOCK_TIMEOUT_S = 60
# Without these, a server that has vanished holds a caller for a quarter of an hour. The URL may set its own.
_POSTGRES_OPTIONS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "20000",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "client_encoding": "utf8",
    "application_name": "kernelpick",
}
_JSON = {"json_serializer": encoding.dumps, "json_deserializer": encoding.loads}

_BAD_FILE = ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")
_NO_SPACE = ("SQLITE_FULL", "SQLITE_IOERR", "53100", "58030")
_NO_RIGHT = ("25006", "42501")
_LOCKED = ("SQLITE_BUSY", "55P03")
# A connection's failures, a server that is stopping or starting, a deadlock.
_PASSING = ("08", "57P", "53300", "40001", "40P01")


class Access(enum.Enum):
    """What a transaction does. SQLite has one writer at a time; in PostgreSQL, only the last two take turns."""

    READ = 0
    APPEND = 1
    HISTORY = 2  # The schema, op descriptions, promotions and publications.
    USAGE = 3


class Unreachable(KernelpickError):
    """The database may well answer if asked again. A write that ends so may or may not have been committed."""


def sqlite_engine(url: sa.URL) -> sa.Engine:
    # The default journal, not WAL: one file to copy, and no shared memory, which network filesystems lack.
    # No pool: a connection that was kept would go on reading a file that has since been replaced.
    options = {"timeout": _LOCK_TIMEOUT_S, "isolation_level": None}
    engine = sa.create_engine(url, poolclass=sa.NullPool, connect_args=options, **_JSON)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _record: Any) -> None:
        connection.execute("PRAGMA foreign_keys = ON")
        # A large write stays in memory until its commit. Spilling it earlier would lock readers out from then on.
        connection.execute("PRAGMA cache_spill = OFF")

    return engine


def postgres_engine(url: sa.URL) -> sa.Engine:
    # No limit on the pool, so that a thread never times out waiting for another's connection.
    url = url.set(query={**_POSTGRES_OPTIONS, **url.query})
    return sa.create_engine(url, pool_pre_ping=True, pool_size=2, max_overflow=-1, **_JSON)


def begin(connection: sa.Connection, access: Access) -> None:
    if connection.dialect.name == "sqlite":
        # A writer takes the lock at once. SQLite will not wait for one that upgrades from reading.
        connection.exec_driver_sql("BEGIN" if access is Access.READ else "BEGIN IMMEDIATE")
        return
    # A reader sees one moment throughout. A writer must see what was committed while it waited for its turn.
    level = "REPEATABLE READ READ ONLY" if access is Access.READ else "READ COMMITTED"
    connection.exec_driver_sql(f"SET TRANSACTION ISOLATION LEVEL {level}")
    if access in (Access.HISTORY, Access.USAGE):
        connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT_S}s'")
        # A machine that vanishes during its turn must not keep it.
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '120s'")
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({int.from_bytes(b'kpck')}, {access.value})")


def compact(connection: sa.Connection) -> None:
    """Gives freed pages back to the filesystem. PostgreSQL uses them again by itself."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("VACUUM")


def insert(connection: sa.Connection, table: sa.Table) -> Any:
    """An insert with the `on_conflict` methods, which the two dialects spell alike."""
    if connection.dialect.name == "sqlite":
        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql  # Slow to import.

    return postgresql.insert(table)


def explain(error: sa.exc.DBAPIError, name: str) -> KernelpickError:
    cause = str(error.orig).strip().partition("\n")[0]
    code = getattr(error.orig, "sqlite_errorname", None) or getattr(error.orig, "sqlstate", None) or ""
    if code.startswith(_BAD_FILE):
        fix = "Check its permissions, restore it from a backup, or name another with --db"
        return InputError(f"cannot use the database {name}: {cause}. {fix}")
    if code.startswith(_NO_RIGHT):
        return InputError(f"cannot use the database {name}: {cause}. Name a server and a user that may write with --db")
    if code.startswith(_NO_SPACE):
        fix = "What it held is intact. Free space on its disk, or check the disk, and run the command again"
        return KernelpickError(f"the database {name} failed: {cause}. {fix}")
    if code.startswith(_LOCKED):
        return KernelpickError(f"the database {name} is held by another process: {cause}. Try again when that is done")
    if code.startswith(_PASSING) or error.connection_invalidated or (not code and hasattr(error.orig, "pgconn")):
        fix = "Check that its server is up, and the host, name, user and password in the URL"
        return Unreachable(f"cannot reach the database {name}: {cause}. {fix}")
    return KernelpickError(f"the database {name} failed: {cause}")
