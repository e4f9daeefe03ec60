"""The devices that a campaign runs on: this machine's, or a Ray cluster's."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelpick.tuner.executors.opening import open_fleet
    from kernelpick.tuner.executors.workers import Fleet, Worker

__all__ = ["Fleet", "Worker", "open_fleet"]
_HOMES = {"Fleet": "workers", "Worker": "workers", "open_fleet": "opening"}


def __getattr__(name: str) -> Any:
    # Lazy, since the builder uses this package's compilers, and a fleet is made of builders.
    if name not in _HOMES:
        raise AttributeError(f"kernelpick.tuner.executors has no {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
