"""A campaign as it stands, for those who watch it: its runs so far, its families and their trials."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from kernelpick.core.values import Candidate, Values
from kernelpick.core.winners import Subject
from kernelpick.store import rows, tables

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
class Family:
    """`trials` counts by status. `result` is what the campaign's latest promotion of it recorded."""

    id: int
    subject: Subject
    trials: Mapping[str, int]
    result: Mapping[str, Any] | None


@dataclass(frozen=True)
class Progress:
    """One run, with the earlier ones that it resumes: those of the same name, target and toolchain."""

    id: int
    name: str
    target: str
    toolchain: Mapping[str, str]
    status: str
    definition: Mapping[str, Any]
    started_at: datetime
    finished_at: datetime | None
    last_trial_at: datetime | None
    runs: Sequence[int]
    families: Sequence[Family]


def _utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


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
    last = connection.scalar(
        sa.select(_TRIAL.created_at).filter_by(campaign_id=row["id"]).order_by(_TRIAL.id.desc()).limit(1)
    )
    return Progress(
        id=row["id"],
        name=row["name"],
        target=row["target"],
        toolchain=row["toolchain"],
        status=row["status"],
        definition=row["definition"],
        started_at=_utc(row["created_at"]),
        finished_at=row["finished_at"] and _utc(row["finished_at"]),
        last_trial_at=last and _utc(last),
        runs=runs,
        families=_families(connection, runs),
    )


def _families(connection: sa.Connection, runs: Sequence[int]) -> list[Family]:
    counts: dict[int, dict[str, int]] = {}
    tally = sa.select(_TRIAL.subject_id, _TRIAL.status, sa.func.count()).where(_TRIAL.campaign_id.in_(runs))
    for subject, status, count in connection.execute(tally.group_by(_TRIAL.subject_id, _TRIAL.status)):
        counts.setdefault(subject, {})[status] = count
    promoted = sa.select(_PROMOTION.subject_id, _PROMOTION.results).where(_PROMOTION.campaign_id.in_(runs))
    results = dict(connection.execute(promoted.order_by(_PROMOTION.sequence)).tuples().all())
    involved = sa.union(tally.with_only_columns(_TRIAL.subject_id), promoted.with_only_columns(_PROMOTION.subject_id))
    subjects = sa.select(tables.subjects).where(tables.subjects.c.id.in_(involved)).order_by(tables.subjects.c.id)
    return [
        Family(row["id"], rows.subject_from(row), counts.get(row["id"], {}), results.get(row["id"]))
        for row in connection.execute(subjects).mappings()
    ]


def outcomes(connection: sa.Connection, progress: Progress, family: Family) -> list[Outcome]:
    """Oldest first, without the finals that passed."""
    columns = _TRIAL.variant, _TRIAL.config, _TRIAL.tokens, _TRIAL.status, _TRIAL.detail, _TRIAL.latency_us
    query = sa.select(*columns).filter_by(subject_id=family.id).where(_TRIAL.campaign_id.in_(progress.runs))
    found = connection.execute(query.where((_TRIAL.stage != "final") | (_TRIAL.status != "ok")).order_by(_TRIAL.id))
    return [Outcome(Candidate(variant, Values(config)), *rest) for variant, config, *rest in found]
