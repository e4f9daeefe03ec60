"""The process that imports a recording's kernels, and writes down what there is to tune.

`python -m kernelpick.engines.launches.workloads OUTPUT FOLDER MODULE...`
"""

from __future__ import annotations

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelpick.core.errors import InputError
from kernelpick.core.spec.fields import family_of
from kernelpick.core.values import Values
from kernelpick.engines.launches.ops import Replays, survey

_MAX_SIZES = 12


def thinned(counts: dict[int, int]) -> dict[int, int]:
    """Drops the sizes that leave the least gap, but not the ends, nor the odd one at which other tiles are checked."""
    counts = dict(sorted(counts.items()))
    odd = max((size for size in counts if size % 2), default=None)
    while len(sizes := list(counts)) > _MAX_SIZES:
        inner = (at for at in range(1, len(sizes) - 1) if sizes[at] != odd)
        at = min(inner, key=lambda at: math.log(sizes[at + 1] / sizes[at - 1]) * math.log1p(counts[sizes[at]]))
        counts[sizes[at + 1]] += counts.pop(sizes[at])
    return counts


def workloads_of(replays: Replays) -> Iterator[dict[str, Any]]:
    families: dict[Values, dict[int, int]] = defaultdict(dict)
    for shape, launches in replays.launches.items():
        families[family_of(shape)][shape["tokens"]] = max(1, sum(launch.count for _, launch in launches))
        recording, launch = launches[0]
        for _, view in launch.views:
            if view.blob:  # Damage shows now, and not after minutes of tuning.
                recording.contents(view)
    for family, counts in families.items():
        sizes = thinned(counts)
        yield {"op": replays.spec.name, "shape": family, "tokens": list(sizes), "weight": list(sizes.values())}


def main(output: str, folder: str, *modules: str) -> None:
    try:
        found = survey([Path(folder)], modules)
        workloads = [workload for replays in found.kernels.values() for workload in workloads_of(replays)]
        document: dict[str, Any] = {"workloads": workloads, "notes": found.notes}
    except InputError as error:
        document = {"error": str(error)}
    Path(output).write_text(json.dumps(document), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
