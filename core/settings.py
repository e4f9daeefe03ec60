"""The environment variables that kernelpick reads."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, fields
from pathlib import Path

import platformdirs


@dataclass(frozen=True)
class Settings:
    db: str | None
    source: str | None
    cache: str | None
    pin: str | None
    channel: str | None
    # The server requires these, and resolvers send them.
    token: str | None = field(repr=False)
    report_token: str | None = field(repr=False)
    # For uploads, which the server may limit to one channel.
    write_token: str | None = field(repr=False)
    write_channel: str | None

    @classmethod
    def from_environment(cls) -> Settings:
        return cls(**{f.name: os.environ.get(f"KERNELPICK_{f.name.upper()}", "").strip() or None for f in fields(cls)})

    @property
    def db_or_default(self) -> str:
        return self.db or str(platformdirs.user_data_path("kernelpick") / "kernelpick.db")

    @property
    def cache_folder(self) -> Path:
        if self.cache:
            return Path(os.path.expanduser(self.cache))  # noqa: PTH111 - Path's raises for an unknown user.
        return platformdirs.user_cache_path("kernelpick")
