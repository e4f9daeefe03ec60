"""The store that a tuner works with: a database's own, or a server's."""

from __future__ import annotations

import os

from kernelpick.core.errors import InputError
from kernelpick.core.settings import Settings
from kernelpick.store.queries import Store
from kernelpick.store.remote import RemoteStore


def open_store(
    db: str | os.PathLike[str] | None, channel: str | None, server: str | None = None, *, dry_run: bool = False
) -> Store:
    """`db` and `channel` are by default the environment's. A new channel is started, except in a dry run."""
    settings = Settings.from_environment()
    if server is not None:
        if db is not None:
            raise InputError("--server and --db each say where results go; give one")
        return RemoteStore(server, channel or settings.channel, read_only=dry_run)
    store = Store(db or settings.db_or_default, channel=channel or settings.channel)
    if not dry_run:
        store.start_channel()
    return store
