"""Repeats a command, with SIGKILL at its commit and then at ever later writes, until it ends by itself.

`python -m tests.support.killed DB COMMAND...`, where `upload FILE` stands for that request to a server. After each run
it prints a hash of all that the database holds.
"""

import contextlib
import hashlib
import io
import itertools
import os
import signal
import sys
from pathlib import Path

import sqlalchemy as sa
from fastapi.testclient import TestClient

from kernelpick.cli.app import app
from kernelpick.core.snapshot.document import shipped
from kernelpick.service import create_app
from kernelpick.store import migrate, schema  # noqa: F401
from kernelpick.store.location import parse_url


def content(db):
    with sa.create_engine(parse_url(db), poolclass=sa.NullPool).connect() as connection:
        names = sorted(sa.inspect(connection).get_table_names())
        tables = [(name, sorted(map(repr, connection.exec_driver_sql(f"SELECT * FROM {name}")))) for name in names]
    return hashlib.sha256(repr(tables).encode()).hexdigest()


def attempt(db, command, fatal):
    writes = itertools.count()

    def count(statement):
        if not statement.lstrip().startswith(("SELECT", "PRAGMA", "BEGIN", "SET")):
            seen.append(statement)
            if next(writes) == fatal or (statement, fatal) == ("COMMIT", None):
                os.kill(os.getpid(), signal.SIGKILL)

    seen = []
    sa.event.listen(sa.Engine, "before_cursor_execute", lambda _, cursor, statement, *rest: count(statement))
    sa.event.listen(sa.Engine, "commit", lambda _: seen and count("COMMIT"))
    if command[0] == "upload":
        client = TestClient(create_app(db, write_token="w"), headers={"Authorization": "Bearer w"})
        client.post("/v1/bundles", content=Path(command[1]).read_bytes()).raise_for_status()
    else:
        with contextlib.redirect_stdout(io.StringIO()):
            app([*command, "--db", db], standalone_mode=False)


def main(db, *command):
    shipped()
    print(content(db), flush=True)
    for fatal in itertools.chain([None], (2**n - 1 for n in itertools.count(1))):
        if not (child := os.fork()):
            attempt(db, command, fatal)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(content(db), flush=True)
        if status != -signal.SIGKILL:
            sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
