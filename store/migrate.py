"""Upgrading the schema. Alembic is slow to import, so only what needs it imports this."""

from __future__ import annotations

import threading

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

# Alembic keeps the running migration in module globals.
_MIGRATING = threading.Lock()


def upgrade(connection: sa.Connection, scripts: str, revision: str = "head") -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", scripts.replace("%", "%%"))
    with _MIGRATING:
        command.upgrade(config, revision)
