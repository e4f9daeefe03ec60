"""Runs the production sampler on a fully measured search space, with a table in place of a device.

A table is a CSV, gzipped or not: one column for each parameter, `time_ms` (empty on failure), `status`, and
`shape_*` columns if it has several shapes. `FILE@V` takes the shapes whose first shape column is V.
A score is the optimum's time over the best time found. Given a folder, it runs the ten reference cases in it.
"""

from __future__ import annotations

import argparse
import csv
import gc
import gzip
import json
import math
import random
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.goals import Goals
from kernelpick.tuner.campaign.definition import SamplerName
from kernelpick.tuner.search.proposer import Proposer
from kernelpick.tuner.search.space import Space, ordered

MAX_ROWS = 2_000_000
# Proposals are timed on tables of more rows than this, and also after this many results told at once.
_LARGE, _RESUMED = 17_000, 400
_MOE, _FLYDSL = "triton_fused_moe_h100.csv.gz", "flydsl_moe1_i256_gfx950.csv.gz"
# Each with its warm start: the same kernel on another GPU, or at half the size.
REFERENCE_CASES = [
    ("convolution_a100.csv.gz", "convolution_mi250x.csv.gz"),
    ("convolution_a4000.csv.gz", "convolution_a100.csv.gz"),
    ("convolution_mi250x.csv.gz", "convolution_a100.csv.gz"),
    ("convolution_w6600.csv.gz", "convolution_mi250x.csv.gz"),
    ("gemm_rtx3090.csv.gz", "gemm_rtx2080ti.csv.gz"),
    ("gemm_rtx2080ti.csv.gz", "gemm_rtx3090.csv.gz"),
    (f"{_MOE}@512", f"{_MOE}@256"),
    (f"{_MOE}@4096", f"{_MOE}@2048"),
    (f"{_FLYDSL}@8", f"{_FLYDSL}@4"),
    (f"{_FLYDSL}@8192", f"{_FLYDSL}@4096"),
]


class TableError(Exception):
    pass


@dataclass(frozen=True)
class Table:
    """One shape. `numbers` gives each config's place among the file's data rows."""

    shape: dict[str, Any]
    parameters: list[str]
    times: dict[tuple[Any, ...], float | None]
    numbers: dict[tuple[Any, ...], int]


def _value(cell: str) -> Any:
    try:
        number = float(cell)
    except ValueError:
        return cell or None
    return cell if not math.isfinite(number) else int(number) if number.is_integer() else number


def _records(path: Path) -> Iterator[dict[str, str]]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    with (gzip.open if is_gzip else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file)
        header = [name.strip() for name in next(reader, [])]
        if "time_ms" not in header:
            raise TableError(f"{path} needs a comma-separated header with a time_ms column, got {header[:8]}")
        for cells in reader:
            if any(cells):
                if len(cells) != len(header) or reader.line_num > MAX_ROWS:
                    raise TableError(
                        f"{path}, line {reader.line_num}: expected {len(header)} cells, in at most {MAX_ROWS} rows"
                    )
                yield dict(zip(header, map(str.strip, cells), strict=True))


def read_tables(name: str) -> list[Table]:
    path, _, wanted = (name, "", "") if Path(name).exists() or "@" not in name else name.rpartition("@")
    tables: dict[tuple[Any, ...], Table] = {}
    try:
        for number, record in enumerate(_records(Path(path))):
            cell, passed = record.pop("time_ms"), record.pop("status", "ok").lower() == "ok"
            time_ms = _value(cell) if passed else None
            if time_ms is not None and (isinstance(time_ms, str) or time_ms <= 0):
                raise TableError(f"{path}, data row {number}: time_ms must be a positive number or empty, got {cell!r}")
            shape = {column: _value(record.pop(column)) for column in list(record) if column.startswith("shape_")}
            if not wanted or next(iter(shape.values()), None) == _value(wanted):
                table = tables.setdefault(tuple(shape.values()), Table(shape, list(record), {}, {}))
                row = tuple(map(_value, record.values()))
                table.times.setdefault(row, time_ms)
                table.numbers.setdefault(row, number)
    except (OSError, EOFError, UnicodeError, csv.Error) as error:
        raise TableError(f"cannot read {path}: {error}") from None
    if not tables or not next(iter(tables.values())).parameters:
        raise TableError(f"{name} has no rows, or no parameter columns")
    return list(tables.values())


def hint_for(table: Table, sources: Sequence[Table]) -> dict[tuple[Any, ...], float | None]:
    """The source of the nearest shape, in the table's order of columns."""

    def gap(source: Table) -> float:
        pairs = [(size, source.shape.get(name, size)) for name, size in table.shape.items()]
        return sum(abs(math.log2((1 + a) / (1 + b))) if type(a) is type(b) is int else a != b for a, b in pairs)

    source = min(sources, key=gap)
    if missing := set(table.parameters) - set(source.parameters):
        raise TableError(f"the warm table lacks the parameters {sorted(missing)}")
    places = [source.parameters.index(name) for name in table.parameters]
    slowest_first = sorted(source.times.items(), key=lambda item: -(item[1] or math.inf))
    return {tuple(row[place] for place in places): time_ms for row, time_ms in slowest_first}


@dataclass(frozen=True)
class Run:
    visited: list[int]
    score: float
    proposal_cpu_s: list[float]
    setup_cpu_s: float


def replay(
    table: Table, warm: Sequence[Table], sampler: SamplerName, budget: int, seeds: int, batch: int, told: int = 0
) -> list[Run]:
    """Each run first hears of `told` random results, as on a resume. They are no part of its score."""
    axes = {name: ordered(row[column] for row in table.times) for column, name in enumerate(table.parameters)}
    space, hints = Space(axes, table.times), [hint_for(table, warm)] if warm else []
    optimum = min(filter(None, table.times.values()), default=0)
    runs = []
    for seed in range(seeds):
        if len(space.rows) > _LARGE:
            gc.collect()  # Or some proposal is charged for clearing away the earlier runs.
        start = time.process_time()
        proposer, rows, costs = Proposer(space, sampler, seed, hints), [], []
        setup = time.process_time() - start
        for row in random.Random(seed).sample(space.rows, told):
            proposer.tell(row, table.times[row])
        while count := min(batch, budget - len(rows), proposer.remaining):
            for _ in range(count):
                start = time.process_time()
                rows.append(proposer.ask())
                costs.append(time.process_time() - start)
            for row in rows[-count:]:
                proposer.tell(row, table.times[row])
        best = min(filter(None, map(table.times.get, rows)), default=math.inf)
        runs.append(Run([table.numbers[row] for row in rows], optimum / best, costs, setup))
    return runs


def reference_cases(folder: Path, seeds: int) -> None:
    settings = {
        "cold, 50": (False, 50, 1, 0.935),
        "warm, 25": (True, 25, 1, 0.925),
        "by 16, 100": (False, 100, 16, 0.96),
    }
    scores: dict[str, list[float]] = {name: [] for name in settings}
    timed: list[Run] = []
    resumed: list[Run] = []
    print(f"{'':40}" + "".join(f"{name:>12}" for name in settings))
    for case, source in REFERENCE_CASES:
        (table,), warm = read_tables(str(folder / case)), read_tables(str(folder / source))
        for name, (is_warm, budget, batch, _) in settings.items():
            runs = replay(table, warm if is_warm else [], "surrogate", budget, seeds, batch)
            scores[name].append(statistics.fmean(run.score for run in runs))
            timed += runs if len(table.times) > _LARGE else []
        if len(table.times) > _LARGE:
            for sources in ([], warm):
                resumed += replay(table, sources, "surrogate", 8, min(seeds, 3), 1, _RESUMED)
        print(f"{case:40}" + "".join(f"{column[-1]:12.3f}" for column in scores.values()), flush=True)
    goals = Goals()
    for name, (*_, goal) in settings.items():
        goals.at_least(f"{name} evaluations", statistics.fmean(scores[name]), goal)
    costs_ms = {
        "a proposal": [1e3 * cost for run in timed for cost in run.proposal_cpu_s],
        f"a proposal after {_RESUMED} results told at once": [1e3 * c for run in resumed for c in run.proposal_cpu_s],
    }
    setups_ms = [1e3 * run.setup_cpu_s for run in timed]
    for name, costs in {**costs_ms, "setting up, once a search": setups_ms}.items():
        print(f"CPU among 18,000 configs for {name}: mean {statistics.fmean(costs):.1f} ms, most {max(costs):.1f} ms")
    goals.at_most("the slowest proposal, ms", max(map(max, costs_ms.values())), 50)
    goals.exit()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, got {text!r}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--warm", metavar="FILE", help="a table of the same kernel to start from")
    parser.add_argument("--budget", type=_positive, default=50, help="evaluations in each run")
    parser.add_argument("--seeds", type=_positive, default=30)
    parser.add_argument("--batch", type=_positive, default=1, help="proposals made before any result is told")
    parser.add_argument("--json", action="store_true", help="print the data rows that each seed visited, in order")
    options = parser.parse_args()
    if Path(options.file).is_dir():
        reference_cases(Path(options.file), options.seeds)
    tables, warm = read_tables(options.file), read_tables(options.warm) if options.warm else []
    settings = (options.budget, options.seeds, options.batch)
    if options.json:
        shapes = [
            {"shape": t.shape, "visited": [run.visited for run in replay(t, warm, "surrogate", *settings)]}
            for t in tables
        ]
        print(json.dumps({"visited": shapes[0]["visited"]} if len(shapes) == 1 else {"shapes": shapes}))
        return
    for table in tables:
        print(f"{options.file} {table.shape or ''}: {len(table.times)} configs, {options.budget} evaluations")
        for sampler in ("surrogate", "tpe", "random"):
            runs = replay(table, warm, sampler, *settings)
            cost_ms = 1e3 * statistics.fmean(cost for run in runs for cost in run.proposal_cpu_s)
            print(
                f"  {sampler:10}{statistics.fmean(run.score for run in runs):.3f}  ({cost_ms:.1f} ms a proposal)",
                flush=True,
            )


if __name__ == "__main__":
    try:
        main()
    except TableError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
