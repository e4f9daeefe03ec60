"""Each target at a glance: its winners, and how they meet its traffic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.winners import Subject
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.usage import remedies
from kernelpick.core.usage.counts import Usage
from kernelpick.core.usage.coverage import Coverage, Miss, coverage
from kernelpick.core.usage.remedies import Remedy
from kernelpick.core.values import Values
from kernelpick.service.dashboard.index import FamilyEntry, Index

# Each costs a lookup, so coverage is judged on the most called.
MAX_SHAPES = 2000
MAX_TARGETS = 24
_MAX_TOOLCHAINS, _MAX_MISSES, _MAX_STALE = 4, 8, 5


class ReportedTraffic:
    """The most called shapes, the busiest first, and the toolchains that each target reports with them.

    `held_back` has the families whose latest winners were rolled back. Neither `is_known` without the database.
    """

    def __init__(self, usages: Sequence[Usage], held_back: set[Subject], is_known: bool = True) -> None:
        self.usages, self.held_back, self.is_known = usages, held_back, is_known
        self._withdrawn = {(each.op, each.family, each.target) for each in held_back}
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

    def renewal(self, entry: FamilyEntry, spec: OpSpec | None) -> Remedy:
        subject = entry.subject
        return remedies.for_stale(spec, (subject.op, subject.family, subject.target) in self._withdrawn)


@dataclass(frozen=True)
class TargetView:
    """It counts the families that answer for the target, under whichever name they are held.

    `misses` and `renewals` are the first few misses and stale families, by what mends them.
    """

    name: str
    measured: int
    imported: int
    winners: int
    stale: int
    traffic: Coverage | None
    misses: Mapping[Remedy, Sequence[Miss]]
    renewals: Mapping[Remedy, Sequence[tuple[FamilyEntry, str]]]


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
    ops, renewals = index.snapshot.ops, defaultdict(list)
    for entry, cause in stale[:_MAX_STALE]:
        renewals[traffic.renewal(entry, ops.get(entry.subject.op))].append((entry, cause))
    misses = remedies.for_misses(covered.missed_shapes[:_MAX_MISSES] if covered else (), name, ops, traffic.held_back)
    return TargetView(name, len(entries) - imported, imported, winners, len(stale), covered, misses, renewals)
