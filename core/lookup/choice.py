"""The answer to a lookup."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from kernelpick.core.snapshot.winners import Evidence

Match = Literal["exact", "range", "near", "default"]


@dataclass(frozen=True, slots=True)
class Choice:
    """Which kernel to use, and how far to trust that.

    Attributes:
        target: The target that answered. It differs from the one asked for when a winner is borrowed.
        config: Values for the variant's parameters. It cannot be altered.
        match: `exact` at a tuned size, `range` between tuned sizes, `near` beyond them or from a sibling
            device, `default` when no winner applies.
        evidence: `measured` by the tuner, `imported`, `compiled` but never run, or `none`.
        stale: Whether the asker's toolchain or the variant's source differs from the measured one.
        latency_us: None unless this very shape was timed on this target.
        snapshot: The digest of the snapshot that answered.
    """

    op: str
    target: str
    variant: str
    config: Mapping[str, Any]
    match: Match
    evidence: Evidence
    stale: bool
    latency_us: float | None
    snapshot: str
    reason: str

    def to_dict(self) -> dict[str, Any]:
        """The choice as the command line and the server give it."""
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"config": dict(self.config)}
