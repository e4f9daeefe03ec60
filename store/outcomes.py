"""A campaign's trials as they stand now. A failure that was mended, or a time of earlier code, no longer does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from kernelpick.core.errors import InputError
from kernelpick.core.snapshot.winners import Subject
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Candidate, Values
from kernelpick.store import encoding, records, tables

_TRIAL, _OP = tables.trials.c, tables.ops.c
_OUTCOME = _TRIAL.variant, _TRIAL.config, _TRIAL.tokens, _TRIAL.status, _TRIAL.detail, _TRIAL.latency_us


class Outcome(NamedTuple):
    """A trial without its samples."""

    candidate: Candidate
    tokens: int
    status: str
    detail: str
    latency_us: float | None


class Failures(NamedTuple):
    """`standing` has one outcome for each candidate that fails. `mended` counts those that failed, and do no longer."""

    standing: Sequence[Outcome] = ()
    mended: int = 0


class Described(NamedTuple):
    spec: OpSpec
    at: datetime


def latest_descriptions(connection: sa.Connection, ops: set[str]) -> dict[str, Described]:
    """In any channel, withdrawn or not: a rollback changes nobody's code."""
    query = sa.select(_OP.name, _OP.id).where(_OP.name.in_(ops)).order_by(_OP.sequence)
    latest = {row.name: row.id for row in connection.execute(query)}
    found = connection.execute(sa.select(tables.ops).where(_OP.id.in_(latest.values())))
    return {row.name: Described(OpSpec.from_dict(row.description), row.created_at) for row in found}


def _outcome(row: Any) -> Outcome:
    return Outcome(Candidate(row.variant, Values(row.config)), row.tokens, row.status, row.detail, row.latency_us)


def timings(connection: sa.Connection, runs: Sequence[int], subject_id: int) -> list[Outcome]:
    """The search's, oldest first, for each variant's latest source among them."""
    query = sa.select(*_OUTCOME, _TRIAL.source).filter_by(subject_id=subject_id, status="ok").order_by(_TRIAL.id)
    found = connection.execute(query.where(_TRIAL.campaign_id.in_(runs), _TRIAL.stage != "final")).all()
    sources = {row.variant: row.source for row in found}
    return [_outcome(row) for row in found if row.source == sources[row.variant] and (row.latency_us or 0) > 0]


def failures(
    connection: sa.Connection, runs: Sequence[int], subjects: Mapping[int, Subject], described: Mapping[str, Described]
) -> dict[int, Failures]:
    """Those of the runs, by subject. Any campaign may have shown one to be mended."""
    query = sa.select(*_OUTCOME, _TRIAL.id, _TRIAL.subject_id, _TRIAL.campaign_id, _TRIAL.source, _TRIAL.created_at)
    query = query.where(_TRIAL.campaign_id.in_(runs), _TRIAL.status != "ok").order_by(_TRIAL.id)
    failed: dict[int, dict[Candidate, Any]] = defaultdict(dict)
    for row in connection.execute(query):
        if row.subject_id in subjects:
            failed[row.subject_id][_outcome(row).candidate] = row
    # A run never goes back to what failed in it.
    first = min((row.campaign_id for own in failed.values() for row in own.values()), default=0)
    passed, sources = _since(connection, first, list(failed))

    def stands(candidate: Candidate, row: Any) -> bool:
        subject, latest = subjects[row.subject_id], described.get(subjects[row.subject_id].op)
        id_, source = sources.get((row.subject_id, row.variant), (0, ""))
        if id_ > row.id and source != row.source:
            return False
        # As for the tuner, a wrong result is not undone by a right one, but for an incumbent's.
        is_lasting = row.status == "incorrect" and not (latest and latest.spec.incumbent == row.variant)
        if not is_lasting and passed.get((row.subject_id, candidate), 0) > row.id:
            return False
        return not latest or latest.at < row.created_at or _still_has(latest.spec, subject, candidate, row)

    standing = {id_: [_outcome(row) for c, row in own.items() if stands(c, row)] for id_, own in failed.items()}
    return {id_: Failures(own, len(failed[id_]) - len(own)) for id_, own in standing.items()}


def _since(
    connection: sa.Connection, run: int, subject_ids: Sequence[int]
) -> tuple[dict[tuple[int, Candidate], int], dict[tuple[int, str], tuple[int, str]]]:
    """After the run: the id of each candidate's last pass, and that of each variant's last trial, with its source."""
    passed, sources = {}, {}
    groups = _TRIAL.subject_id, _TRIAL.variant, _TRIAL.source, sa.cast(_TRIAL.config, sa.Text), _TRIAL.status
    query = sa.select(*groups, last := sa.func.max(_TRIAL.id)).where(_TRIAL.campaign_id > run).group_by(*groups)
    found = records.among(connection, query.order_by(last), _TRIAL.subject_id, subject_ids)
    for subject, variant, source, config, status, id_ in found:
        sources[subject, variant] = id_, source
        if status == "ok":
            passed[subject, Candidate(variant, Values(encoding.loads(config)))] = id_
    return passed, sources


def _still_has(spec: OpSpec, subject: Subject, candidate: Candidate, row: Any) -> bool:
    try:
        shape = spec.shape({**subject.family, "tokens": row.tokens})
        return spec.is_current(candidate.variant, row.source) and not spec.objection(candidate, shape, subject.target)
    except InputError:  # It has the family no longer.
        return False
