"""The environment variables that kernelpick reads."""

from __future__ import annotations

import os
from dataclasses import dataclass

import platformdirs


@dataclass(frozen=True)
class Settings:
    db: str | None
    source: str | None

    @classmethod
    def from_environment(cls) -> Settings:
        return cls(db=os.environ.get("KERNELPICK_DB") or None, source=os.environ.get("KERNELPICK_SOURCE") or None)

    @property
    def db_or_default(self) -> str:
        return self.db or str(platformdirs.user_data_path("kernelpick") / "kernelpick.db")
