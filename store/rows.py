"""Core types to table rows and back."""

from __future__ import annotations

import json
import math
from typing import Any

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.trial import Build, Trial
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.values import Candidate, Values, canonical_json


def _candidate_row(candidate: Candidate, source: str) -> dict[str, Any]:
    return {"variant": candidate.variant, "config": dict(candidate.config), "source": source}


def _candidate(row: Any) -> tuple[Candidate, str]:
    return Candidate(row["variant"], Values(row["config"])), row["source"]


def subject_row(subject: Subject) -> dict[str, str]:
    return {
        "op": subject.op,
        "family": canonical_json(subject.family),
        "target": subject.target.name,
        "toolchain": canonical_json(subject.toolchain),
    }


def subject_from(row: Any) -> Subject:
    family, toolchain = (Values(json.loads(row[name])) for name in ("family", "toolchain"))
    return Subject(row["op"], family, parse_target(row["target"]), toolchain)


def build_key(subject: Subject) -> dict[str, str]:
    return {
        "op": subject.op,
        "family": canonical_json(subject.family),
        "arch": subject.target.arch,
        "triton": subject.toolchain.get("triton", ""),
    }


def build_row(build: Build) -> dict[str, Any]:
    outcome = {"status": build.status, "detail": build.detail, "binary_hash": build.binary}
    return _candidate_row(build.candidate, build.source) | outcome | {"resources": dict(build.resources)}


def build_from(row: Any) -> Build:
    return Build(*_candidate(row), row["status"], row["detail"], row["resources"], row["binary_hash"])


_TRIAL_COLUMNS = ("tokens", "status", "detail", "errors", "stage", "heat", "timing", "cache_policy")


def trial_row(trial: Trial) -> dict[str, Any]:
    columns = {name: getattr(trial, name) for name in (*_TRIAL_COLUMNS, "samples_us", "latency_us")}
    return _candidate_row(trial.candidate, trial.source) | columns


def trial_from(row: Any) -> Trial:
    return Trial(*_candidate(row), samples_us=tuple(row["samples_us"]), **{name: row[name] for name in _TRIAL_COLUMNS})


def _latencies(winner: Winner) -> list[list[float]]:
    # A snapshot is strict JSON, so one NaN here would stop every later publish.
    return [[tokens, float(us)] for tokens, us in winner.latency_us.items() if math.isfinite(us)]


def promotion_row(promotion: Promotion) -> dict[str, Any]:
    winners = [
        _candidate_row(w.candidate, w.source)
        | {"low": w.low, "high": w.high, "evidence": w.evidence, "latency_us": _latencies(w)}
        for w in promotion.winners
    ]
    return {"winners": winners, "barred": [_candidate_row(*entry) for entry in promotion.barred]}


def promotion_from(row: Any) -> Promotion:
    winners = [
        Winner(w["low"], w["high"], *_candidate(w), dict(w["latency_us"]), w["evidence"]) for w in row["winners"]
    ]
    return Promotion(subject_from(row), winners, [_candidate(entry) for entry in row["barred"]])
