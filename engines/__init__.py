"""Other projects' files and kernels, and model configs."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelpick.engines.decorator.launcher import launcher
    from kernelpick.engines.decorator.serving import autotune
    from kernelpick.engines.decorator.tuning import tunable
    from kernelpick.engines.launches.overrides import override
    from kernelpick.engines.launches.tiles import Tiles

__all__ = ["Tiles", "autotune", "launcher", "override", "tunable"]

# Imported on first use, since they need torch and the base install has none.
_MODULES = {
    "Tiles": "launches.tiles",
    "autotune": "decorator.serving",
    "launcher": "decorator.launcher",
    "override": "launches.overrides",
    "tunable": "decorator.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"kernelpick.engines has no {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
