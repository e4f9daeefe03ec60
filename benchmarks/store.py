"""What a small change costs beside 100,000 imported rows and beside 1,000,000, in SQLite. The two take turns."""

from __future__ import annotations

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

from benchmarks.goals import Goals
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.usage.counts import Usage
from kernelpick.core.values import Values
from kernelpick.engines.survey import survey
from kernelpick.store import Store
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.workflows.traffic import MAX_TOKENS, MissTuner

OP, TARGET = "aiter.a8w8_blockscale_gemm", "mi355x"
HEADER = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio"
SIZES_PER_FAMILY, ROWS_PER_IMPORT, REPORTED_SHAPES, ROUNDS = 10, 100_000, 500, 15
PUBLISH, IDLE = "a one-row import and publish", "an idle watch round"


def lines(numbers: range, k: int = 7168) -> Iterator[str]:
    dice = random.Random(numbers.start)
    for number in numbers:
        family, size = divmod(number, SIZES_PER_FAMILY)
        kernel, us = dice.randrange(200), dice.uniform(5, 500)
        yield f"gfx950,256,{2**size},{128 * (1 + family)},{k},ck,{kernel},0,{us:.4f},tile_{kernel},1,1,0.0"


def import_rows(db: Path, rows: Iterator[str]) -> None:
    """As `kernelpick import` does, without the start of Python."""
    table = db.with_name("a8w8_blockscale_tuned_gemm.csv")
    table.write_text("\n".join([HEADER, *rows, ""]))
    found = survey([table], None).rows
    with Store(db) as store:
        assert sum(verdict.added for verdict in store.import_bundles([], "a benchmark", found).verdicts) == len(found)


def watcher(store: Store) -> Callable[[], None]:
    """A round of `tune --from-traffic --watch`, with traffic that the snapshot answers."""
    shapes = (Values(tokens=1, N=128 * (1 + family), K=7168) for family in range(REPORTED_SHAPES))
    store.add_usage([Usage(OP, TARGET, Values(), shape, 1, 0) for shape in shapes])
    fleet = SimpleNamespace(machines=[Machine(parse_target(TARGET), Values(), shipped().ops, "graph", "")])
    tuner = MissTuner(store, lambda op, shape: 0, MAX_TOKENS, None)

    def one_round() -> None:
        result = tuner.round(fleet, 60, False, True, None)
        assert not (result.work or result.skipped or result.published)

    return one_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000], metavar=("SMALL", "LARGE"))
    sizes = parser.parse_args().rows
    times: dict[str, dict[int, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))

    def timed(what: str, size: int, work: Callable[..., object], *arguments: object) -> None:
        cpu, wall = time.process_time(), time.perf_counter()
        work(*arguments)
        times[what][size].append((time.process_time() - cpu, time.perf_counter() - wall))

    with tempfile.TemporaryDirectory() as folder:
        dbs = {size: Path(folder, f"{size}.db") for size in sizes}
        for size, db in dbs.items():
            for start in range(0, size, ROWS_PER_IMPORT):
                import_rows(db, lines(range(start, min(start + ROWS_PER_IMPORT, size))))
        before = {size: db.stat().st_size for size, db in dbs.items()}
        for turn in range(ROUNDS):
            for size, db in dbs.items():
                timed(PUBLISH, size, import_rows, db, lines(range(turn * 10, turn * 10 + 1), k=512))
        for size, db in dbs.items():
            growth = (db.stat().st_size - before[size]) / ROUNDS
            print(f"{size:,} rows take {before[size] / 1e6:,.0f} MB, and each such change {growth / 1e3:,.0f} KB")

        stores = {size: Store(db) for size, db in dbs.items()}
        rounds = {size: watcher(store) for size, store in stores.items()}
        for size in sizes:
            timed("a watcher's first round, which reads the snapshot", size, rounds[size])
        for _ in range(ROUNDS):
            for size in sizes:
                timed(IDLE, size, rounds[size])
        for size, store in stores.items():
            import_rows(dbs[size], lines(range(1), k=1024))
            timed("a watcher's round after someone's publish", size, rounds[size])
            timed("the whole format 1 document", size, store.live_snapshot().to_json)
            store.close()

    goals = Goals()
    for what, by_size in times.items():
        small, large = ([statistics.median(each) for each in zip(*by_size[size], strict=True)] for size in sizes)
        print(f"{what}: {small[0]:.3f} and {large[0]:.3f} CPU s; {small[1]:.3f} and {large[1]:.3f} s of wall time")
        for clock, one, other in zip(("CPU", "wall"), small, large, strict=True) if what in (PUBLISH, IDLE) else ():
            goals.at_most(f"{what}, large over small, in {clock} time", other / one, 2)
    goals.exit()


if __name__ == "__main__":
    main()
