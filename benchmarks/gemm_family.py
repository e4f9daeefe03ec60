"""What the GEMM benchmarks share: running `kernelpick tune`, and re-timing its picks."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks.judge import check, cold_copies, side_by_side
from kernelpick import kernels
from kernelpick.core.values import Candidate, Values
from kernelpick.kernels.ops.gemm import OP
from kernelpick.store import Store

# DeepSeek-V3's fused low-rank query and key-value projection. It is narrow enough that Triton and cuBLAS trade
# places across the sizes, and is not among the shipped winners, so a campaign starts from nothing.
FAMILY = OP.spec.family({"n": 2112, "k": 7168})


def timed_process(arguments: list[str], triton_cache: Path | None = None) -> tuple[Any, float]:
    """A new Python process's JSON output, and its wall time from start to exit."""
    environment = os.environ | ({"TRITON_CACHE_DIR": str(triton_cache)} if triton_cache else {})
    start = time.monotonic()
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, env=environment, check=True)
    return json.loads(done.stdout), time.monotonic() - start


def tune(db: Path, workload: Mapping[str, Any], triton_cache: Path | None = None, **settings: Any) -> tuple[Any, float]:
    """The family's part of the report, and the command's wall time."""
    campaign = db.with_suffix(".yaml")
    campaign.write_text(yaml.safe_dump({"workloads": [{"op": "gemm", "shape": dict(FAMILY), **workload}], **settings}))
    report, wall_s = timed_process(
        ["-m", "kernelpick.cli", "tune", str(campaign), "--db", str(db), "--json"], triton_cache
    )
    return report["families"][0], wall_s


def candidate_of(row: Mapping[str, Any]) -> Candidate:
    return Candidate(row["variant"], Values(row["config"]))


def finalists(db: Path) -> dict[int, list[Candidate]]:
    """At each size, those that were timed in a final, fastest first."""
    with Store(db) as store:
        trials = [trial for subject in store.subjects("gemm") for trial in store.trials(subject)]
    found: dict[int, list[Candidate]] = {}
    for trial in sorted((t for t in trials if t.stage == "final" and t.latency_us), key=lambda t: t.latency_us or 0):
        found.setdefault(trial.tokens, []).append(trial.candidate)
    return found


def retime(tokens: int, candidates: Iterable[Candidate]) -> dict[Candidate, float]:
    """Checks each candidate's output, then times them side by side on cold weights."""
    shape = {**FAMILY, "tokens": tokens}
    arguments = OP.inputs(shape, kernels.Inputs("cuda", tokens))
    x, out, wanted = arguments["x"], arguments["out"], OP.reference(**arguments)["out"]
    contenders = {c: lambda weight, c=c: OP.runs[c.variant](c.config, x, weight, None, out) for c in candidates}
    for candidate, run in contenders.items():
        out.fill_(torch.nan)
        run(arguments["weight"])
        check(f"{candidate} at {tokens} tokens", OP.tolerance(shape), out, wanted)
    return side_by_side(contenders, cold_copies(arguments["weight"]), laps=4)
