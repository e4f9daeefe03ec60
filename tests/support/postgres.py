"""A throw-away PostgreSQL cluster on loopback. A test file imports the fixtures that it uses.

`postgres` is an empty database with `url`, `stop()` and `start()`. `any_db` runs a test on both kinds of database.
"""

import atexit
import functools
import itertools
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

REQUIRED = "KERNELPICK_REQUIRE_POSTGRES"
_SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "shared_buffers": "16MB",
    # Tests kill the server, never the machine, so what it has written is safe without this.
    "fsync": "off",
    "autovacuum": "off",
    "jit": "off",
}


def find_binaries():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = shutil.which("initdb") or (debian and debian[-1])
    return Path(initdb).resolve().parent if initdb else None


class Cluster:
    def __init__(self, binaries):
        self.password = secrets.token_hex(12)
        self._binaries, self._server, self._names = binaries, None, itertools.count()
        # Not under pytest's folders, which are closed to other users.
        self._folder = Path(tempfile.mkdtemp(prefix="kernelpick-postgres-"))
        self._options = {"cwd": self._folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        atexit.register(self._remove)
        (self._folder / "password").write_text(self.password)
        (self._folder / "password").chmod(0o644)
        initdb = [binaries / "initdb", "-Ddata", "-Utester", "--pwfile=password", "-Ascram-sha-256", "-EUTF8"]
        done = subprocess.run([*initdb, "--no-locale", "--no-sync"], capture_output=True, text=True, **self._options)
        assert done.returncode == 0, done.stderr
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def url(self, name):
        return f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/{name}"

    def start(self):
        """Returns once the server answers. Does nothing if it is running."""
        if self._server:
            return
        settings = [f"--{name}={value}" for name, value in _SETTINGS.items()]
        with (self._folder / "log").open("w") as log:
            command = [self._binaries / "postgres", "-Ddata", f"-p{self.port}", *settings]
            self._server = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        deadline = time.monotonic() + 60
        while "ready to accept connections" not in (said := (self._folder / "log").read_text()):
            assert self._server.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.02)

    def stop(self, crash=False):
        """With `crash` there is no checkpoint, and the next start recovers from the log."""
        if server := self._server:
            self._server = None
            server.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            server.wait(60)

    def execute(self, statement, name="postgres"):
        import psycopg

        with psycopg.connect(self.url(name), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        self.start()
        name = f"test{next(self._names)}"
        self.execute(f"CREATE DATABASE {name}")
        return Postgres(self, name)

    def _remove(self):
        self.stop(crash=True)
        shutil.rmtree(self._folder)


@dataclass(frozen=True)
class Postgres:
    """An empty database, with the controls of the server that holds it."""

    cluster: Cluster
    name: str

    @property
    def url(self):
        return self.cluster.url(self.name)

    def stop(self, crash=False):
        self.cluster.stop(crash)

    def start(self):
        self.cluster.start()

    def execute(self, statement):
        return self.cluster.execute(statement, self.name)


# One for the process. A session fixture would be made again for each file that imports it.
_cluster = functools.cache(Cluster)


def new_database():
    try:
        import psycopg  # noqa: F401

        missing = None if find_binaries() else "PostgreSQL's initdb; run .ci/packages"
    except ImportError:
        missing = "psycopg; install the postgres extra"
    if missing:
        (pytest.fail if os.environ.get(REQUIRED) else pytest.skip)(f"needs {missing}")
    return _cluster(find_binaries()).new_database()


@pytest.fixture
def postgres():
    return new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def any_db(request, tmp_path):
    """Where an empty database is, of each kind in turn."""
    return str(tmp_path / "test.db") if request.param == "sqlite" else new_database().url
