"""The resolver at scale: loading 100,000 winners, a lookup among them against one among 100, and its memory.

Each figure comes from a new process. The winners are made up, at four to a family, each with two tuned sizes.
"""

from __future__ import annotations

import argparse
import itertools
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from benchmarks.goals import Goals
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.values import Values
from kernelpick.resolver import Resolver

RANGES = ((1, 8), (9, 64), (65, 512), (513, 4096))


def write_snapshot(path: Path, winners: int) -> None:
    spec, target = shipped().ops["gemm"], parse_target("mi355x")
    variant, toolchain = spec.variants["matrix_unit"], Values(triton="3.6.0", torch="2.11.0", rocm="7.2.0")
    sizes = itertools.product([16, 32, 64, 128], [32, 64, 128], [32, 64, 128], [1, 2, 4, 8])
    names = ("block_m", "block_n", "block_k", "split_k")
    candidates = itertools.cycle([variant.complete(dict(zip(names, size, strict=True)), target) for size in sizes])
    promotions = [
        Promotion(
            Subject("gemm", spec.family({"n": 64 * (family + 1), "k": 4096}), target, toolchain),
            [
                Winner(
                    low,
                    high,
                    next(candidates),
                    variant.source,
                    {t: round(t**0.5 + family / 997, 3) for t in (low, high)},
                )
                for low, high in RANGES
            ],
        )
        for family in range(winners // len(RANGES))
    ]
    path.write_text(Snapshot([spec], promotions).to_json())


def peak_mb() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def load(folder: Path) -> dict[str, float]:
    start = time.perf_counter()
    resolvers = {"large": Resolver(folder / "large.json")}
    figures = {"load_s": time.perf_counter() - start, "peak_mb": peak_mb()}
    resolvers["small"] = Resolver(folder / "small.json")
    statements = {
        "repeated": "resolver.resolve('gemm', target='mi355x', tokens=8, n=640, k=4096)",
        "new": "resolver.resolve('gemm', target='mi355x', tokens=next(fresh), n=640, k=4096)",
    }
    for kind, statement in statements.items():
        timers = [
            timeit.Timer(statement, globals={"resolver": r, "fresh": itertools.count(1)}) for r in resolvers.values()
        ]
        samples = [[timer.timeit(200 if kind == "new" else 20000) for timer in timers] for _ in range(19)]
        figures[kind] = statistics.median(large / small for large, small in samples)
    return figures


def flood(shapes: int) -> dict[str, float]:
    """With a server that refuses every connection, so that no count is ever sent."""
    with socket.socket() as held, tempfile.TemporaryDirectory() as cache:
        held.bind(("127.0.0.1", 0))
        resolver = Resolver(f"http://127.0.0.1:{held.getsockname()[1]}", poll_s=1, cache_dir=cache)
        figures = {}
        for asked in range(1, shapes + 1):
            resolver.resolve("gemm", target="mi355x", tokens=asked % 1000, n=1 + asked // 1000, k=4096)
            resolver.report_step(asked)
            if asked in (shapes // 4, shapes):
                figures["end_mb" if asked == shapes else "quarter_mb"] = peak_mb()
        return figures


def in_new_process(*arguments: str) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.resolver", *arguments]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--flood", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.load or options.flood:
        print(json.dumps(load(options.load) if options.load else flood(options.flood)))
        return
    goals = Goals()
    with tempfile.TemporaryDirectory() as name:
        write_snapshot(Path(name, "large.json"), 100_000)
        write_snapshot(Path(name, "small.json"), 100)
        runs = [in_new_process("--load", name) for _ in range(3)]
    figures = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    goals.at_most("seconds to load 100,000 winners", figures["load_s"], 1)
    goals.at_most("the whole process's peak memory, MB", figures["peak_mb"], 200)
    for kind in ("repeated", "new"):
        goals.at_most(f"a {kind} lookup among them, over one among 100", figures[kind], 1.1)
    figures = in_new_process("--flood", "1000000")
    print("peak MB after 250,000 distinct shapes {quarter_mb:.0f}, after a million {end_mb:.0f}".format(**figures))
    goals.at_most("the second over the first", figures["end_mb"] / figures["quarter_mb"], 1.1)
    goals.exit()


if __name__ == "__main__":
    main()
