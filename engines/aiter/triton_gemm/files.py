"""The op's winners as AITER's JSON files, which hold one config for all the sizes up to each power of two."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from kernelpick.core.errors import InputError
from kernelpick.core.hardware.target import Target
from kernelpick.core.lookup.answers import table_for, winner_at
from kernelpick.core.lookup.choose import is_own, lookup
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.imported.rows import ImportedRow, by_slot, standing
from kernelpick.core.snapshot.imported.rules import M_BOUNDS
from kernelpick.core.spec.fields import MAX_SIZE
from kernelpick.core.values import Values, spell
from kernelpick.engines.aiter import triton_configs
from kernelpick.engines.aiter.triton_gemm.source import KERNEL, NAME, installed, loader

_ANY_SHAPE = Values(kernel=KERNEL, gluon=False, B=0, N=0, K=0)
_BUCKETS = {
    "any" if high == MAX_SIZE else f"M_LEQ_{high}": (below + 1, high)
    for below, high in itertools.pairwise((0, *M_BOUNDS, MAX_SIZE))
}
_USE = (
    "AITER reads the files below triton/ only from its own ops/triton/configs; copy them there. On gfx950, vLLM 0.35 "
    "then runs this Triton kernel for those shapes, and no longer those of a8w8_blockscale_tuned_gemm.csv"
)


def tuned_files(
    snapshot: Snapshot, rows: Sequence[ImportedRow], target: Target | None
) -> tuple[dict[str, str], list[str]]:
    """Each file's text by its path below the export's folder, and notes for the user."""
    sizes: dict[tuple[Target, Values], set[int]] = defaultdict(set)
    for promotion in snapshot.promotions:
        subject = promotion.subject
        if subject.op == NAME and (target is None or is_own(target, subject.target)):
            sizes[subject.target, subject.family].update(t for winner in promotion.winners for t in winner.latency_us)
    files: dict[str, str] = {}
    notes, root = [], installed()
    defaults = [standing(rivals) for rivals in by_slot(row for row in rows if row.family == _ANY_SHAPE).values()]
    for place, family in sorted(sizes, key=lambda key: (-key[0].facts["units"], key[0].name, spell(key[1]))):
        label = f"{NAME}, {spell(family)} on {place},"
        if not (won := dict(_winners(snapshot, place, family, sizes[place, family]))):
            continue
        try:
            written = _files(snapshot, root, defaults, place, Values(_ANY_SHAPE, **family), won)
        except Exception as error:  # noqa: BLE001 - AITER's code, of a release that may be unknown.
            notes.append(f"{label} is left out: {error}")
            continue
        if next(iter(written)) in files:
            notes.append(f"{label} is left out: AITER has one file for all of {place.arch}. Export with --target")
        files = written | files
    return files, notes + [_USE] * bool(files)


def _winners(snapshot: Snapshot, target: Target, family: Values, tuned: set[int]) -> Iterator[tuple[str, Values]]:
    """A bucket gets the winner at its largest tuned size."""
    for key, (low, high) in _BUCKETS.items():
        if inside := [tokens for tokens in tuned if low <= tokens <= high]:
            choice = lookup(snapshot, snapshot.ops[NAME], target, Values(family, tokens=max(inside)))
            if choice.variant == "tuned":
                yield key, Values(choice.config)


def _files(
    snapshot: Snapshot,
    root: Path | None,
    defaults: Sequence[ImportedRow],
    target: Target,
    family: Values,
    won: Mapping[str, Values],
) -> dict[str, str]:
    """The family's file comes first. AITER uses it whole, so the other buckets keep what it would pick without it."""

    def row(shape: Values, given: Mapping[str, Values]) -> ImportedRow:
        own = _own_choice(snapshot, root, target, shape)
        entries = tuple((key, given.get(key) or own(low)) for key, (low, _) in _BUCKETS.items())
        layout = triton_configs.layout_in(root, target.arch, KERNEL) if root else ()
        return ImportedRow(triton_configs.GEMM, shape, Target(target.arch), entries, stack=layout)

    # AITER refuses an architecture that has no default file, and ships none for NVIDIA's.
    ours = [row(family, won), *([] if target.backend == "hip" else [row(_ANY_SHAPE, {})])]
    written = triton_configs.write([*ours, *([] if root else defaults)])
    return {f"triton/{path}": text for path, text in itertools.islice(written, len(ours))}


def _own_choice(snapshot: Snapshot, root: Path | None, target: Target, family: Values) -> Callable[[int], Values]:
    """From an imported file for this very shape, else from the installed AITER, else from the imported default."""
    spec = snapshot.ops.get(triton_configs.GEMM)
    imported = spec and table_for(snapshot, spec, target, family, Values())
    load = loader(root, lambda: target) if root else None

    def own(tokens: int) -> Values:
        winner = winner_at(imported, tokens) if imported else None
        if imported and winner and (imported.subject.family == family or not load):
            return winner.candidate.config
        if not load:
            raise InputError(
                "its other sizes need AITER's own configs. Export where AITER is installed, or import them"
            )
        return Values(load(tokens, family["N"] or None, family["K"] or None))

    return own
