"""Our winners as rows of AITER's tables, at the sizes that make its padding rule follow their ranges."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kernelpick.core.hardware.target import Target
from kernelpick.core.lookup.answers import serves
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.imported.rows import ImportedRow
from kernelpick.core.snapshot.imported.rules import batched_sizes, moe_size, padded_sizes
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.spec.imported import OPS
from kernelpick.core.values import Candidate, Values, spell
from kernelpick.engines.aiter.installed import TUNERS
from kernelpick.engines.aiter.tables import LAYOUTS

SUFFIX = "_kernels"
INCUMBENT = "aiter"
# The generation of our rows, which is past that of any import.
MEASURED = 2**62
# Up to here a crossover is followed to the token, and from there to AITER's next step of padding.
_EXACT_UP_TO, _MOST_TOKENS = 256, 2**20


@dataclass
class Placed:
    """`rows` are whole tables. `ours` are those of them that are winners, and `tuned` one for each tuned size."""

    rows: list[ImportedRow]
    ours: list[ImportedRow] = field(default_factory=list)
    tuned: list[ImportedRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def row_of(subject: Subject, tokens: int, candidate: Candidate, latency_us: float | None = None) -> ImportedRow:
    table = subject.op.removesuffix(SUFFIX)
    config = Values(candidate.config, **({"libtype": candidate.variant} if "libtype" in LAYOUTS[table].config else {}))
    device = Target(subject.target.arch, subject.target.facts["units"])
    return ImportedRow(table, subject.family, device, ((tokens, config),), latency_us=latency_us, generation=MEASURED)


def promotions(snapshot: Snapshot, target: Target | None) -> Iterator[Promotion]:
    """Those of the tables' ops, the latest first. Where an operator has overruled a winner, AITER keeps its own."""
    overruled = {override.op for override in snapshot.overrides}
    for promotion in snapshot.promotions:
        subject = promotion.subject
        is_ours = subject.op.endswith(SUFFIX) and subject.op.removesuffix(SUFFIX) in TUNERS
        if is_ours and subject.target.backend == "hip" and (not target or serves(subject.target, target)):
            yield _as_served(snapshot, promotion) if subject.op in overruled else promotion


def _as_served(snapshot: Snapshot, promotion: Promotion) -> Promotion:
    subject, winners = promotion.subject, []
    for winner in promotion.winners:
        shapes = (Values(subject.family, tokens=tokens) for tokens in (winner.low, winner.high, *winner.latency_us))
        choices = (lookup(snapshot, snapshot.ops[subject.op], subject.target, s, subject.toolchain) for s in shapes)
        stands = all(Candidate(choice.variant, Values(choice.config)) == winner.candidate for choice in choices)
        winners.append(winner if stands else replace(winner, candidate=Candidate(INCUMBENT, Values())))
    return replace(promotion, winners=winners)


def release_in(source: str) -> str:
    """Of the AITER that a variant was measured with."""
    return source.partition("-")[0]


def place(
    chosen: Iterable[Promotion],
    known: Iterable[ImportedRow],
    release_of: Callable[[str], str],
    can_run: Callable[[ImportedRow], bool] = lambda row: True,
) -> Placed:
    """Lays winners over `known`, which has one row for a key. Those of another release are left out."""
    tables: dict[tuple[object, ...], dict[tuple[Values, int], ImportedRow]] = defaultdict(dict)
    placed = Placed([])
    for row in known:
        if row.op in TUNERS:
            tables[_kin(row)][row.family, int(row.entries[0][0])] = row
        else:
            placed.rows.append(row)
    done: dict[tuple[object, ...], Values] = {}
    for promotion in chosen:
        subject, sample = promotion.subject, row_of(promotion.subject, 1, Candidate("", Values()))
        name, kin = f"{LAYOUTS[sample.op].file}.csv, {spell(subject.family)} on {subject.target}", _kin(sample)
        winners = [winner for winner in promotion.winners if winner.candidate.variant != INCUMBENT]
        if not winners or done.get(kin) == subject.family:
            continue
        if any(release_in(winner.source) != release_of(sample.op) for winner in winners):
            placed.notes.append(f"{name}: left out, since it was tuned with another AITER. Tune again")
        elif kin in done:
            unread = TUNERS[sample.op].unread
            placed.notes.append(f"{name}: left out, since AITER runs the rows of {done[kin][unread]} for any {unread}")
        else:
            done[kin] = subject.family
            _place_family(promotion, winners, tables[kin], can_run, placed, name)
    placed.rows += (row for table in tables.values() for row in table.values())
    return placed


def _kin(row: ImportedRow) -> tuple[object, ...]:
    return row.op, row.target, Values({k: v for k, v in row.family.items() if k != TUNERS[row.op].unread})


def _place_family(
    promotion: Promotion,
    winners: Sequence[Winner],
    table: dict[tuple[Values, int], ImportedRow],
    can_run: Callable[[ImportedRow], bool],
    placed: Placed,
    name: str,
) -> None:
    subject = promotion.subject
    before = {size: row for (family, size), row in sorted(table.items(), key=lambda item: item[0][0] == subject.family)}
    while True:
        rows, lost = _rows(promotion, winners, before)
        unbuilt = [size for size, row in rows.items() if row.generation == MEASURED and not can_run(row)]
        if not (blocked := [w for w in winners if any(w.low <= size <= w.high for size in unbuilt)]):
            break
        placed.notes += (f"{name}: {winner.span} left out, since AITER is not built with it" for winner in blocked)
        winners = [winner for winner in winners if winner not in blocked]
    if lost:
        sizes = ", ".join(map(str, lost))
        placed.notes.append(f"{name}: no row can name AITER's default, so tokens {sizes} are padded to one of ours")
    table.update({(subject.family, size): row for size, row in rows.items()})
    placed.ours += (row for row in rows.values() if row.generation == MEASURED)
    placed.tuned += (row for row in rows.values() if row.generation == MEASURED and row.latency_us)


def _rows(
    promotion: Promotion, winners: Sequence[Winner], before: Mapping[int, ImportedRow]
) -> tuple[dict[int, ImportedRow], list[int]]:
    """The rows to add, and the tuned sizes that should have kept AITER's default and cannot."""
    subject, rows, lost = promotion.subject, dict[int, ImportedRow](), []
    table = subject.op.removesuffix(SUFFIX)
    tuned = [tokens for winner in promotion.winners for tokens in winner.latency_us]
    # AITER pads upwards, so a row bears only on the sizes that come after it here. Wide layers also fall back to 8192.
    sizes = sorted({*_steps(table, max(w.high for w in promotion.winners)), *before, *tuned}, reverse=True)
    for size in sorted(sizes, key=lambda size: size != 8192):
        winner = next((winner for winner in promotion.winners if winner.low <= size <= winner.high), None)
        if winner is None or (OPS[table].rule == "power_of_two" and moe_size(size) != size):
            continue
        orders = _orders(table, subject.family, size)
        now = [next((rows.get(s) or before[s] for s in order if s in rows or s in before), None) for order in orders]
        if winner in winners:
            row = row_of(subject, size, winner.candidate, winner.latency_us.get(size))
            if row.latency_us or any(not each or each.entries[0][1] != row.entries[0][1] for each in now):
                rows[size] = row
        elif any(each and each.generation == MEASURED for each in now):
            if old := next((before[s] for s in orders[0] if s in before), None):
                entries = ((size, old.entries[0][1]),)
                rows[size] = replace(old, family=subject.family, entries=entries, latency_us=None, details=Values())
            elif size in winner.latency_us:
                lost.append(size)
    return rows, sorted(lost)


def _steps(table: str, most: int) -> Iterator[int]:
    size = 1
    while size <= min(most, _MOST_TOKENS):
        yield size
        if OPS[table].rule == "power_of_two":
            size *= 2
        else:
            size = size + 1 if size < _EXACT_UP_TO else padded_sizes(size + 1, 0)[1]


def _orders(table: str, family: Values, size: int) -> list[Sequence[int]]:
    """The sizes that AITER tries in turn. For one table its C++ picks the kernel by one rule, and Python the split."""
    if (rule := OPS[table].rule) == "power_of_two":
        return [(size,)]
    return [*itertools.repeat(batched_sizes(size), rule == "batched"), padded_sizes(size, family["N"])]
