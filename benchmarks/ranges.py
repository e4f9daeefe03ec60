"""Whether tunes agree, and how good the served choice is between the tuned sizes.

One GEMM family is tuned three times, with different seeds, empty databases and no warm start. They share only
Triton's cache of binaries. Then a fourth campaign, which knows all that the first found, searches at 30 unlisted
token counts, drawn evenly on a log scale. The best there is the fastest of its finalists and the three served choices.
"""

from __future__ import annotations

import argparse
import random
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import gemm_family
from benchmarks.gemm_family import candidate_of
from benchmarks.goals import Goals
from benchmarks.judge import require_gpu
from kernelpick.core.values import Candidate

LISTED = [1, 16, 32, 64, 128, 256, 512, 1024]


def unlisted(count: int, seed: int) -> list[int]:
    draw, sizes = random.Random(seed), set()
    while len(sizes) < count:
        sizes = (sizes | {round(LISTED[-1] ** draw.random())}) - set(LISTED)
    return sorted(sizes)


def tune_listed(db: Path, seed: int) -> list[dict[str, Any]]:
    report, wall_s = gemm_family.tune(db, {"tokens": LISTED}, seed=seed, warm_start=False)
    kernels = {candidate_of(row) for row in report["ranges"]}
    print(
        f"seed {seed}: {wall_s:.0f} s, {report['compiled']} compiled, "
        f"{len(kernels)} winners in {len(report['ranges'])} ranges",
        flush=True,
    )
    return list(report["ranges"])


def served(ranges: list[dict[str, Any]], tokens: int) -> Candidate:
    for row in ranges:
        if row["low"] <= tokens <= row["high"]:
            return candidate_of(row)
    raise SystemExit(f"a tune left no winner at {tokens} tokens")


def compare_tunes(tunes: list[list[dict[str, Any]]], goals: Goals) -> None:
    print("tokens  each tune's winner, us")
    gaps = []
    for tokens in LISTED:
        picks = [served(ranges, tokens) for ranges in tunes]
        times = gemm_family.retime(tokens, picks)
        gaps.append(max(times.values()) / min(times.values()))
        print(f"{tokens:6}" + "".join(f"{times[pick]:9.2f}" for pick in picks), flush=True)
    goals.at_most("the slowest tune's winner over the fastest's, at worst", max(gaps), 1.03)


def compare_between(db: Path, tunes: list[list[dict[str, Any]]], sizes: list[int], budget: str, goals: Goals) -> None:
    reference = Path(shutil.copy(db, db.with_name("reference.db")))
    report, wall_s = gemm_family.tune(reference, {"tokens": sizes}, seed=len(tunes), budget=budget)
    print(f"the search at the unlisted sizes: {wall_s:.0f} s, {report['compiled']} compiled, {report['trials']} trials")
    if unsearched := [size["tokens"] for size in report["sizes"] if not size["variant"]]:
        print(f"it held no final at {unsearched} tokens; give it a larger --budget")
    goals.at_most("sizes that the search did not finish", len(unsearched), 0)
    finalists, rows = gemm_family.finalists(reference), []
    print("tokens  best us  each tune's choice, then the first's winner at the nearest size, as shares of it")
    for tokens in sizes:
        nearest = served(tunes[0], min(LISTED, key=lambda size: abs(size - tokens)))
        picks = [*(served(ranges, tokens) for ranges in tunes), nearest]
        times = gemm_family.retime(tokens, [*picks, *list(dict.fromkeys(finalists.get(tokens, ())))[:3]])
        rows.append([min(times.values()) / times[pick] for pick in picks])
        print(f"{tokens:6}{min(times.values()):9.2f}" + "".join(f"{share:8.3f}" for share in rows[-1]))
    *ours, rule = zip(*rows, strict=True)
    print(f"the nearest-size rule: geometric mean {statistics.geometric_mean(rule):.3f}, worst {min(rule):.3f}")
    for seed, shares in enumerate(ours):
        goals.at_least(f"served by seed {seed}, geometric mean", statistics.geometric_mean(shares), 0.99)
    goals.at_least("served, worst", min(map(min, ours)), 0.85)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="of the unlisted token counts")
    parser.add_argument("--budget", default="45s", help="of the search at the unlisted token counts")
    parser.add_argument("--keep", type=Path, help="a folder to leave the databases in")
    options = parser.parse_args()
    require_gpu()
    goals = Goals()
    with tempfile.TemporaryDirectory() as name:
        folder = options.keep or Path(name)
        tunes = [tune_listed(folder / f"seed{seed}.db", seed) for seed in range(3)]
        compare_tunes(tunes, goals)
        compare_between(folder / "seed0.db", tunes, unlisted(30, options.seed), options.budget, goals)
    goals.exit()


if __name__ == "__main__":
    main()
