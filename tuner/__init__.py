"""The tuner: propose, compile, check, time, promote.

The process that calls `tune` imports neither torch nor a kernel. Candidates run only in its children.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelpick.tuner.campaign.definition import Campaign, Workload
    from kernelpick.tuner.promotion.report import TuneReport
    from kernelpick.tuner.workflows.tuning import tune

__all__ = ["Campaign", "TuneReport", "Workload", "tune"]
_HOMES = {
    "Campaign": "campaign.definition",
    "Workload": "campaign.definition",
    "TuneReport": "promotion.report",
    "tune": "workflows.tuning",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that a child process does not pay for Optuna and SQLAlchemy.
    if name not in _HOMES:
        raise AttributeError(f"kernelpick.tuner has no {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
