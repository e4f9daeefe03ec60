"""A campaign as it stands, for those who watch it: its runs so far, its families and their trials."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from kernelpick.core.errors import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.winners import Subject
from kernelpick.core.values import Candidate, Values
from kernelpick.store import heartbeats, rows, standing, tables
from kernelpick.store.encoding import utc
from kernelpick.store.members import MEMBER, View

_RUN, _TRIAL, _PROMOTION = tables.campaigns.c, tables.trials.c, tables.promotions.c
_MAX_RUNS = 500


class Outcome(NamedTuple):
    """A trial without its samples."""

    candidate: Candidate
    tokens: int
    status: str
    detail: str
    latency_us: float | None


@dataclass(frozen=True)
class FamilyProgress:
    """`result` is what the campaign's latest promotion of it recorded.

    `trials` leaves out the `finals`, as the tuner's own count does. `new` of them are the latest run's. `failed` is
    of both kinds.
    """

    id: int
    subject: Subject
    trials: int
    new: int
    finals: int
    failed: int
    result: Mapping[str, Any] | None


@dataclass(frozen=True)
class Planned:
    """`tuned` has the sizes that were won by then in any campaign, since a run promotes only what it changes."""

    sizes: Sequence[int]
    tuned: frozenset[int]


@dataclass(frozen=True)
class Progress:
    """One run, with the earlier ones that it resumes: those of the same name, target and toolchain.

    `families` leaves out what only those earlier runs tuned, since the campaign's file may have changed.
    """

    id: int
    name: str
    target: str
    toolchain: Mapping[str, str]
    status: str
    definition: Mapping[str, Any]
    started_at: datetime
    finished_at: datetime | None
    heard_at: datetime
    runs: Sequence[int]
    families: Sequence[FamilyProgress]
    planned: Mapping[Subject, Planned]


def read(connection: sa.Connection, run: int | str | None) -> Progress | None:
    """`run` is an id, or a name for that campaign's latest run, or None for the latest of all."""
    query = sa.select(tables.campaigns).order_by(_RUN.id.desc())
    if run is not None:
        query = query.where(_RUN.id == min(run, 2**31 - 1) if isinstance(run, int) else _RUN.name == run)
    if (row := connection.execute(query.limit(1)).mappings().first()) is None:
        return None
    alike = sa.select(_RUN.id, _RUN.toolchain).filter_by(name=row["name"], target=row["target"])
    earlier = connection.execute(alike.where(_RUN.id <= row["id"]).order_by(_RUN.id.desc()).limit(_MAX_RUNS))
    runs = [id_ for id_, toolchain in earlier if toolchain == row["toolchain"]]
    planned = _planned(connection, row)
    return Progress(
        id=row["id"],
        name=row["name"],
        target=row["target"],
        toolchain=row["toolchain"],
        status=heartbeats.status_of(row),
        definition=row["definition"],
        started_at=utc(row["created_at"]),
        finished_at=row["finished_at"] and utc(row["finished_at"]),
        heard_at=heartbeats.heard_at(row),
        runs=runs,
        families=[each for each in _families(connection, runs) if not planned or each.subject in planned or each.new],
        planned=planned,
    )


def _families(connection: sa.Connection, runs: Sequence[int]) -> list[FamilyProgress]:
    """`runs` has the latest first."""
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    groups = _TRIAL.subject_id, _TRIAL.campaign_id, _TRIAL.stage, _TRIAL.status
    tally = sa.select(*groups, sa.func.count()).where(_TRIAL.campaign_id.in_(runs))
    for subject, run, stage, status, count in connection.execute(tally.group_by(*groups)):
        counts[subject]["finals" if stage == "final" else "trials"] += count
        counts[subject]["new"] += count * (stage != "final" and run == runs[0])
        counts[subject]["failed"] += count * (status not in ("ok", "duplicate"))
    promoted = sa.select(_PROMOTION.subject_id, _PROMOTION.results).where(_PROMOTION.campaign_id.in_(runs))
    results = {row.subject_id: row.results for row in connection.execute(promoted.order_by(_PROMOTION.sequence))}
    involved = sa.union(tally.with_only_columns(_TRIAL.subject_id), promoted.with_only_columns(_PROMOTION.subject_id))
    subjects = sa.select(tables.subjects).where(tables.subjects.c.id.in_(involved)).order_by(tables.subjects.c.id)
    families = []
    for row in connection.execute(subjects).mappings():
        own, result = counts[row["id"]], results.get(row["id"])
        families.append(
            FamilyProgress(
                row["id"], rows.subject_from(row), own["trials"], own["new"], own["finals"], own["failed"], result
            )
        )
    return families


def _planned(connection: sa.Connection, run: Mapping[Any, Any]) -> dict[Subject, Planned]:
    """What a run set out to tune, in its order. It is empty for a run that did not record that."""
    try:
        target, toolchain = parse_target(run["target"]), Values(run["toolchain"])
        sizes = {
            Subject(str(each["op"]), Values(each["family"]), target, toolchain): set(map(int, each["tokens"]))
            for each in run["definition"]["families"]
        }
    except (InputError, LookupError, TypeError, ValueError):  # A bundle may hold any definition.
        return {}
    by_then = _PROMOTION.created_at <= run["finished_at"] if run["finished_at"] else sa.true()
    ops = MEMBER.op.in_({subject.op for subject in sizes})
    tuned = {
        each.subject: frozenset(tokens for winner in each.winners for tokens in winner.latency_us)
        for each in standing.promotions(connection, View.pending(run["channel"]), ops, by_then).values()
    }
    return {key: Planned(sorted(own), tuned.get(key, frozenset())) for key, own in sizes.items()}


def outcomes(connection: sa.Connection, progress: Progress, family: FamilyProgress) -> list[Outcome]:
    """Oldest first, without the finals that passed."""
    columns = _TRIAL.variant, _TRIAL.config, _TRIAL.tokens, _TRIAL.status, _TRIAL.detail, _TRIAL.latency_us
    query = sa.select(*columns).filter_by(subject_id=family.id).where(_TRIAL.campaign_id.in_(progress.runs))
    found = connection.execute(query.where((_TRIAL.stage != "final") | (_TRIAL.status != "ok")).order_by(_TRIAL.id))
    return [Outcome(Candidate(variant, Values(config)), *rest) for variant, config, *rest in found]
