"""The samplers, through `Proposer` on synthetic spaces, and the replay benchmark's command line."""

import itertools
import json
import math
import random
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpick.tuner.search.proposer import Proposer
from kernelpick.tuner.search.space import Space, ordered
from kernelpick.tuner.search.surrogate import process

SAMPLERS = ["surrogate", "tpe", "random", "grid"]
SIZES = [1, 2, 4, 8, 16, 32, 64, 128]
ROWS = list(itertools.product(SIZES, repeat=4))
BEST = (4, 32, 8, 64)
SEEDS = range(5)


def space_of(rows):
    return Space({f"p{i}": ordered(column) for i, column in enumerate(zip(*rows, strict=True))}, rows)


def bowl(row, best=BEST):
    return 1 + sum(math.log2(value / goal) ** 2 for value, goal in zip(row, best, strict=True)) / 4


def search(space, latency, budget, sampler="surrogate", seed=0, batch=1, hints=()):
    proposer, visited = Proposer(space, sampler, seed, hints), []
    while rows := [row for _ in range(min(batch, budget - len(visited))) if (row := proposer.ask())]:
        for row in rows:
            proposer.tell(row, latency(row))
        visited += rows
    return visited


def mean_best(budget, **options):
    space = space_of(ROWS)
    return statistics.fmean(min(map(bowl, search(space, bowl, budget, seed=seed, **options))) for seed in SEEDS)


@pytest.mark.parametrize("batch", [1, 7])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_row_is_proposed_once_and_then_the_search_ends(sampler, batch):
    rows = [("tiled", a, b) for a in SIZES for b in SIZES if a * b <= 32] + [("flat", 4, None), ("torch", None, None)]
    visited = search(space_of(rows), lambda row: None if row[1] == 2 else row[2] or 3, 100, sampler, batch=batch)
    assert sorted(visited, key=rows.index) == rows


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_rows_told_or_reserved_are_not_proposed(sampler):
    rows = ROWS[:24]
    proposer = Proposer(space_of(rows), sampler, 0)
    for row in rows[:10]:
        proposer.tell(row, bowl(row))
    proposer.reserve(rows[10])
    assert sorted(iter(proposer.ask, None)) == rows[11:]


@pytest.mark.parametrize("sampler", ["surrogate", "tpe", "random"])
def test_a_seed_decides_the_run(sampler):
    first, again, other = (search(space_of(ROWS), bowl, 20, sampler, seed, batch=4) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(("batch", "budget"), [(1, 40), (16, 64)])
def test_the_surrogate_beats_random(batch, budget):
    assert mean_best(budget, batch=batch) < 1.2 < mean_best(budget, sampler="random")


def test_it_learns_from_results_that_it_did_not_propose():
    proposer = Proposer(space_of(ROWS), "surrogate", 0)
    for row in random.Random(0).sample([row for row in ROWS if bowl(row) > 1.5], 300):
        proposer.tell(row, bowl(row))
    assert min(bowl(proposer.ask()) for _ in range(8)) <= 1.25


def test_a_proposal_after_many_results_does_bounded_work_and_is_still_good(monkeypatch):
    rows = list(itertools.product(SIZES, SIZES, SIZES, SIZES, range(4)))
    proposer = Proposer(space_of(rows), "surrogate", 0)
    for row in random.Random(0).sample([row for row in rows if bowl(row[:4]) > 1.5], 2000):
        proposer.tell(row, bowl(row[:4]))
    pairs, covariance = [], process.covariance
    monkeypatch.setattr(process, "covariance", lambda a, b: pairs.append(len(a) * len(b)) or covariance(a, b))
    assert min(bowl(proposer.ask()[:4]) for _ in range(4)) <= 1.25
    assert sum(pairs) / 4 < 1_250_000  # Every result with every row would be 33 million.


@pytest.mark.parametrize(("values", "winner"), [([1, 2, 4, 7, 8], 7), ([16, 32, 64, 96, 128], 96)])
def test_a_winner_that_is_not_a_power_of_two_is_found(values, winner):
    def latency(row):
        return bowl(row, (*BEST[:3], winner))

    space = space_of(list(itertools.product(SIZES, SIZES, SIZES, values)))
    assert all((*BEST[:3], winner) in search(space, latency, 60, seed=seed) for seed in SEEDS)


def test_it_learns_to_avoid_a_failing_region():
    def latency(row):
        return None if row[0] >= 16 else bowl(row)

    later = [row for seed in SEEDS for row in search(space_of(ROWS), latency, 40, seed=seed)[10:]]
    assert statistics.fmean(latency(row) is None for row in later) < 0.2  # Half of the space fails.


def test_a_batch_is_varied():
    batches = [search(space_of(ROWS), bowl, 32, seed=seed, batch=16)[16:] for seed in SEEDS]
    pairs = [pair for batch in batches for pair in itertools.combinations(batch, 2)]
    # A sampler blind to what is pending gives one row's neighbours, which differ in about two columns.
    assert statistics.fmean(sum(x != y for x, y in zip(a, b, strict=True)) for a, b in pairs) > 2.1


@pytest.mark.parametrize("kind", ["full", "partial", "winners"])
def test_hints_help(kind):
    def elsewhere(row):
        return bowl(row, (4, 32, 16, 32))

    rows = {"full": ROWS, "partial": random.Random(0).sample(ROWS, 200), "winners": sorted(ROWS, key=elsewhere)[:6]}
    hint = {row: elsewhere(row) for row in rows[kind]}
    assert mean_best(10, hints=[hint]) < mean_best(10) - 0.3


def test_a_misleading_hint_is_overcome():
    assert mean_best(50, hints=[{row: 1 / bowl(row) for row in ROWS}]) < 1.2


def test_hints_with_nothing_usable_change_nothing():
    hints = [{}, {(3, 3, 3, 3): 1.0}, {BEST: None}]
    assert search(space_of(ROWS), bowl, 12, hints=hints) == search(space_of(ROWS), bowl, 12)


def test_a_sampled_space_grows_to_reach_an_optimum_outside_its_first_sample():
    def admits(row):
        return row[0] <= row[1]

    sample = random.Random(0).sample([row for row in ROWS if admits(row) and bowl(row) > 2], 100)
    visited = search(Space(space_of(ROWS).axes, sample, admits=admits), bowl, 70)
    assert BEST in visited
    assert all(map(admits, visited))
    assert len(set(visited)) == len(visited)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("rows", "latency"),
    [
        pytest.param([(1, "a")], lambda row: 1.0, id="one row"),
        pytest.param(ROWS[:16], lambda row: None, id="all fail"),
        pytest.param(ROWS[:16], lambda row: 2.0, id="all tie"),
        pytest.param(list(itertools.product("abcd", "wxyz")), lambda row: ord(row[0]), id="strings"),
        pytest.param([(value / 4,) for value in range(40)], lambda row: 1 + row[0], id="a long axis"),
    ],
)
def test_degenerate_spaces(sampler, rows, latency):
    assert sorted(search(space_of(rows), latency, 100, sampler)) == rows


def replay(*arguments):
    command = [sys.executable, "-m", "benchmarks.replay", *map(str, arguments), "--json"]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)


@pytest.fixture
def table(tmp_path):
    """Twelve rows, of which row 0 fails and row 7 is the fastest."""
    cells = [",failed", *(f"{1 + abs(number - 7)},ok" for number in range(1, 12))]
    path = tmp_path / "table.csv"
    path.write_text("a,b,time_ms,status\n" + "".join(f"{n % 4},{n // 4},{cell}\n" for n, cell in enumerate(cells)))
    return path


def test_replay_numbers_the_data_rows_from_zero(table):
    visited = json.loads(replay(table, "--budget", 20, "--seeds", 2, "--batch", 5).stdout)["visited"]
    assert [sorted(run) for run in visited] == [list(range(12))] * 2


def test_replay_starts_from_the_warm_table_and_keeps_to_the_budget(table):
    visited = json.loads(replay(table, "--warm", table, "--budget", 7, "--seeds", 3, "--batch", 4).stdout)["visited"]
    assert [(run[0], len(run)) for run in visited] == [(7, 7)] * 3


@pytest.mark.parametrize("text", [None, "a,b\n1,2\n", "a,time_ms\n1,fast\n"], ids=["missing", "no times", "bad time"])
def test_replay_refuses_a_bad_file(tmp_path, text):
    path = tmp_path / "bad.csv"
    if text:
        path.write_text(text)
    result = replay(path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "bad.csv" in result.stderr
    assert "Traceback" not in result.stderr
