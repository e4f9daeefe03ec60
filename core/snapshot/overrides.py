"""An operator's word over the measurements: a candidate that must be served, or some that must not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from kernelpick.core.hardware.target import Target, parse_target
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.spec.fields import MAX_SIZE
from kernelpick.core.values import Candidate, Values, content_hash, spell

MAX_REASON = 500
# The toolchain of a stand-in. It names no version, so it is never stale.
STAND_IN = Values(stands_for="force")
# That release refuses a whole snapshot that names any other.
_RELEASED_PRODUCTS = ("h100", "h200", "mi300a", "mi300x", "mi308x", "mi325x", "mi350x", "mi355x")


@dataclass(frozen=True, slots=True)
class Override:
    """A `force` names a whole family and a whole config, for `low` to `high` tokens on one target.

    A `forbid` holds at every size, on the target's whole architecture, for each family and config that has the values
    named. `source` is the variant's hash when it was made, and empty for an imported op.
    """

    kind: Literal["force", "forbid"]
    op: str
    target: Target
    family: Values
    candidate: Candidate
    reason: str
    source: str = ""
    low: int = 1
    high: int = MAX_SIZE

    @property
    def name(self) -> str:
        return content_hash(self.to_dict() | {"reason": "", "source": ""})[:8]

    @property
    def scope(self) -> str:
        sizes = f" for tokens {self.low} to {self.high}" if (self.low, self.high) != (1, MAX_SIZE) else ""
        family = spell(self.family) or "any family"
        where = self.target.arch if self.kind == "forbid" else self.target
        return f"{self.op} {self.candidate}{sizes} in {family} on {where}"

    def __str__(self) -> str:
        return f"{self.kind} {self.name}: {self.scope} ({self.reason})"

    def reaches(self, op: str, family: Mapping[str, Any], target: Target) -> bool:
        """A force for `gfx950` reaches all its products, and one for `mi355x` those who ask for `gfx950`."""
        own = self.target
        if (op, target.arch) != (self.op, own.arch) or not self.family.items() <= family.items():
            return False
        if self.kind == "forbid":
            return True
        if own.product and target.product:
            return own == target
        return own.units is None or target.facts["units"] == own.units

    def bans(self, candidate: Candidate) -> bool:
        named = self.candidate
        is_named = candidate.variant == named.variant and named.config.items() <= candidate.config.items()
        return self.kind == "forbid" and is_named

    def is_banned(self, others: Iterable[Override]) -> bool:
        return any(each.bans(self.candidate) and each.reaches(self.op, self.family, self.target) for each in others)

    def stand_ins(self, others: Iterable[Override]) -> Iterator[Promotion]:
        """A force as winners, for the resolver of 0.1.0. It knows no overrides, nor any evidence below `imported`."""
        if self.kind == "force" and self.source and not self.is_banned(others):
            winner = Winner(self.low, self.high, self.candidate, self.source, {}, "imported")
            for target in dict.fromkeys([self.target, *map(parse_target, _RELEASED_PRODUCTS)]):
                if self.reaches(self.op, self.family, target):
                    yield Promotion(Subject(self.op, self.family, target, STAND_IN), [winner])

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "op": self.op,
            "target": self.target.name,
            "family": dict(self.family),
            "variant": self.candidate.variant,
            "config": dict(self.candidate.config),
            "reason": self.reason,
            "source": self.source,
            "low": self.low,
            "high": self.high,
        }

    @classmethod
    def from_dict(cls, row: Mapping[str, Any]) -> Override:
        place = row["op"], parse_target(row["target"]), Values(row["family"])
        candidate = Candidate(row["variant"], Values(row["config"]))
        return cls(row["kind"], *place, candidate, row["reason"], row["source"], int(row["low"]), int(row["high"]))
