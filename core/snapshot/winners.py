"""Winners, as ranges of tokens within a family."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from kernelpick.core.hardware.target import Target
from kernelpick.core.values import Candidate, Values

Evidence = Literal["measured", "imported", "compiled", "none"]


@dataclass(frozen=True, slots=True)
class Winner:
    """A candidate promoted for `low` to `high` tokens, both included. `latency_us` holds the tuned sizes."""

    low: int
    high: int
    candidate: Candidate
    source: str
    latency_us: Mapping[int, float]
    evidence: Evidence = "measured"

    def __str__(self) -> str:
        return f"{self.candidate} for {self.span}"

    @property
    def span(self) -> str:
        return f"tokens={self.low}" if self.low == self.high else f"tokens {self.low} to {self.high}"


@dataclass(frozen=True, slots=True)
class Subject:
    """What is tuned: one family of one op, on one target, with one toolchain."""

    op: str
    family: Values
    target: Target
    toolchain: Values


@dataclass(frozen=True, slots=True)
class Promotion:
    """A subject's winners, in order of tokens and without overlap.

    `barred` holds the defaults and earlier winners, each with its source hash, that were found unsafe here.
    """

    subject: Subject
    winners: Sequence[Winner]
    barred: Sequence[tuple[Candidate, str]] = ()


@dataclass(frozen=True, slots=True)
class CompiledDefault:
    """A record that a default builds for an architecture and fits it. It says nothing of speed or results."""

    op: str
    arch: str
    candidate: Candidate
    source: str
