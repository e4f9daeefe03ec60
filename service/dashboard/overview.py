"""Each target at a glance: its winners, and how they meet its traffic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.usage.counts import Usage
from kernelpick.core.usage.coverage import Coverage, coverage
from kernelpick.core.values import Values
from kernelpick.service.dashboard.index import FamilyEntry, Index

# Each costs a lookup, so coverage is judged on the most called.
MAX_SHAPES = 2000
MAX_TARGETS = 24
_MAX_TOOLCHAINS = 4


class ReportedTraffic:
    """The most called shapes, the busiest first, and the toolchains that each target reports with them."""

    def __init__(self, usages: Sequence[Usage]) -> None:
        self.usages = usages
        reported: dict[str, dict[Values, None]] = defaultdict(dict)
        for usage in usages:
            reported[usage.target][usage.toolchain] = None
        self._reported = [(parse_target(name), list(own)[:_MAX_TOOLCHAINS]) for name, own in reported.items()]
        self._toolchains: dict[tuple[str, bool], list[Values]] = {}

    def staleness(self, entry: FamilyEntry) -> str | None:
        """Why the family is stale for some engine that it answers."""
        if (kind := (entry.subject.target.name, entry.imported)) not in self._toolchains:
            askers = [own for target, own in self._reported if entry.answers(target)][:MAX_TARGETS]
            self._toolchains[kind] = list(dict.fromkeys(toolchain for own in askers for toolchain in own))
        return entry.staleness(self._toolchains[kind])


@dataclass(frozen=True)
class TargetView:
    """It counts the families that answer for the target, under whichever name they are held."""

    name: str
    measured: int
    imported: int
    winners: int
    stale: Sequence[tuple[FamilyEntry, str]]
    traffic: Coverage | None


def targets(index: Index, traffic: ReportedTraffic) -> list[TargetView]:
    """Those that asked, the busiest first, and then the others that have winners."""
    asking = coverage(index.snapshot, traffic.usages, with_unused=False)[:MAX_TARGETS]
    views = [_view(index, parse_target(each.target).name, traffic, each) for each in asking]
    rest = index.by_target.keys() - {view.name for view in views}
    ranked = sorted(rest, key=lambda name: (-len(index.by_target[name]), name))
    return views + [_view(index, name, traffic, None) for name in ranked]


def _view(index: Index, name: str, traffic: ReportedTraffic, covered: Coverage | None) -> TargetView:
    entries = index.answering(name)
    imported = sum(entry.imported for entry in entries)
    stale = [(entry, cause) for entry in entries if (cause := traffic.staleness(entry))]
    winners = sum(entry.winners for entry in entries)
    return TargetView(name, len(entries) - imported, imported, winners, stale, covered)
