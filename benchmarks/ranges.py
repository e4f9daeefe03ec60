"""How good the served choice is between the tuned sizes, and whether two tunes agree.

One GEMM family is tuned twice, with different seeds, empty databases and no warm start. Then a third campaign,
which knows all that the first found, searches at 30 unlisted token counts, drawn evenly on a log scale.
"""

from __future__ import annotations

import argparse
import random
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks import gemm_family
from benchmarks.gemm_family import FAMILY, candidate_of
from benchmarks.goals import Goals
from benchmarks.judge import require_gpu
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.values import Candidate
from kernelpick.kernels.ops.gemm import OP
from kernelpick.kernels.runtime import hardware
from kernelpick.store import Store

LISTED = [1, 16, 32, 64, 128, 256, 512, 1024]


def unlisted(count: int, seed: int) -> list[int]:
    draw, sizes = random.Random(seed), set()
    while len(sizes) < count:
        sizes = (sizes | {round(LISTED[-1] ** draw.random())}) - set(LISTED)
    return sorted(sizes)


def tune_listed(db: Path, seed: int) -> dict[int, Candidate]:
    report, wall_s = gemm_family.tune(db, {"tokens": LISTED}, seed=seed, warm_start=False)
    kernels = {candidate_of(row) for row in report["ranges"]}
    print(
        f"seed {seed}: {wall_s:.0f} s, {report['compiled']} compiled, "
        f"{len(kernels)} winners in {len(report['ranges'])} ranges"
    )
    return {size["tokens"]: candidate_of(size) for size in report["sizes"]}


def compare_tunes(first: dict[int, Candidate], second: dict[int, Candidate], goals: Goals) -> None:
    print("tokens  first us  second us")
    gaps = []
    for tokens in LISTED:
        times = gemm_family.retime(tokens, [first[tokens], second[tokens]])
        gaps.append(max(times.values()) / min(times.values()))
        print(f"{tokens:6}{times[first[tokens]]:10.2f}{times[second[tokens]]:11.2f}")
    goals.at_most("the slower tune's winner over the faster's, at worst", max(gaps), 1.03)


def compare_between(db: Path, winners: dict[int, Candidate], sizes: list[int], budget: str, goals: Goals) -> None:
    with Store(db) as store:
        snapshot = store.live_snapshot()
    reference = Path(shutil.copy(db, db.with_name("reference.db")))
    report, wall_s = gemm_family.tune(reference, {"tokens": sizes}, seed=2, budget=budget)
    print(f"the search at the unlisted sizes: {wall_s:.0f} s, {report['compiled']} compiled, {report['trials']} trials")
    finalists = gemm_family.finalists(reference)
    scores: dict[str, list[float]] = {"served": [], "nearest size": []}
    print("tokens  best us  served  nearest size")
    for tokens in sizes:
        choice = lookup(snapshot, OP.spec, hardware.target_of(0), {**FAMILY, "tokens": tokens})
        picks = [candidate_of(choice.to_dict()), winners[min(LISTED, key=lambda size: abs(size - tokens))]]
        times = gemm_family.retime(tokens, [*picks, *finalists[tokens][:3]])
        for column, pick in zip(scores.values(), picks, strict=True):
            column.append(min(times.values()) / times[pick])
        print(f"{tokens:6}{min(times.values()):9.2f}{scores['served'][-1]:8.3f}{scores['nearest size'][-1]:14.3f}")
    nearest = scores["nearest size"]
    print(f"the nearest-size rule: geometric mean {statistics.geometric_mean(nearest):.3f}, worst {min(nearest):.3f}")
    goals.at_least("served, geometric mean", statistics.geometric_mean(scores["served"]), 0.97)
    goals.at_least("served, worst", min(scores["served"]), 0.85)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="of the unlisted token counts")
    parser.add_argument("--budget", default="80s", help="of the search at the unlisted token counts")
    parser.add_argument("--keep", type=Path, help="a folder to leave the databases in")
    options = parser.parse_args()
    require_gpu()
    goals = Goals()
    with tempfile.TemporaryDirectory() as name:
        folder = options.keep or Path(name)
        first, second = (tune_listed(folder / f"seed{seed}.db", seed) for seed in (0, 1))
        compare_tunes(first, second, goals)
        compare_between(folder / "seed0.db", first, unlisted(30, options.seed), options.budget, goals)
    goals.exit()


if __name__ == "__main__":
    main()
