"""Each target at a glance: its winners, and how they meet its traffic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelpick.core.coverage import Coverage, coverage
from kernelpick.core.imported.answers import serves
from kernelpick.core.lookup import is_own
from kernelpick.core.target import parse_target
from kernelpick.core.usage import Usage
from kernelpick.core.values import Values
from kernelpick.service.dashboard.index import Entry, Index

# Each costs a lookup, so coverage is judged on the most called.
MAX_SHAPES = 2000
MAX_TARGETS = 24
_MAX_TOOLCHAINS = 4


@dataclass(frozen=True)
class TargetView:
    """`owners` are the names under which its winners are held, as `mi355x` holds those for `gfx950`."""

    name: str
    owners: Sequence[str]
    measured: int
    imported: int
    winners: int
    stale: Sequence[tuple[Entry, str]]
    traffic: Coverage | None


def targets(index: Index, usages: Sequence[Usage]) -> list[TargetView]:
    """Those that asked, the busiest first, and then the others that have winners. `usages` has the busiest first."""
    toolchains: dict[str, dict[Values, None]] = defaultdict(dict)
    for usage in usages:
        toolchains[usage.target][usage.toolchain] = None
    views, shown = [], set()
    for traffic in coverage(index.snapshot, usages, with_unused=False)[:MAX_TARGETS]:
        asked = parse_target(traffic.target)
        owners = [name for name, entries in index.by_target.items() if _answers(entries, traffic.target)]
        views.append(_view(index, asked.name, owners, list(toolchains[traffic.target])[:_MAX_TOOLCHAINS], traffic))
        shown.add(asked.name)
    rest = sorted(index.by_target.keys() - shown, key=lambda name: (-len(index.by_target[name]), name))
    return views + [_view(index, name, [name], [], None) for name in rest]


def _answers(entries: Sequence[Entry], asked: str) -> bool:
    return any(_is_for(entry, asked) for entry in {entry.imported: entry for entry in entries}.values())


def _is_for(entry: Entry, asked: str) -> bool:
    owner, target = entry.subject.target, parse_target(asked)
    return serves(owner, target) if entry.imported else is_own(target, owner)


def _view(
    index: Index, name: str, owners: Sequence[str], toolchains: Sequence[Mapping[str, str]], traffic: Coverage | None
) -> TargetView:
    entries = [entry for owner in owners for entry in index.by_target[owner] if owner == name or _is_for(entry, name)]
    imported = sum(entry.imported for entry in entries)
    stale = [(entry, cause) for entry in entries if (cause := entry.staleness(toolchains))]
    winners = sum(entry.winners for entry in entries)
    return TargetView(name, owners, len(entries) - imported, imported, winners, stale, traffic)
