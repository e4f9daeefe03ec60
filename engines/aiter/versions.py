"""Which versions of AITER an export's rows were tuned on, as far as their imports were labelled."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from kernelpick.core.hardware.target import Target
from kernelpick.core.lookup.answers import serves
from kernelpick.core.snapshot.imported.rows import ImportedRow, best, by_slot
from kernelpick.core.text import plural
from kernelpick.engines.aiter.tables import LAYOUTS


def versions(rows: Iterable[ImportedRow], target: Target | None) -> Iterator[str]:
    labels: dict[str, Counter[str]] = defaultdict(Counter)
    for row in map(best, by_slot(rows).values()):
        if row.op in LAYOUTS and (not target or serves(row.target, target)):
            labels[LAYOUTS[row.op].file][row.label] += 1
    for file, counts in sorted(labels.items()):
        for label in sorted(filter(None, counts)):
            yield f"{file}.csv has {counts[label]:,} of its {plural(counts.total(), 'imported row')} from {label}"
