"""The dashboard's pages with 100,000 winners and 100,000 reported shapes, beside the same pages with 100 of each."""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks.goals import Goals
from benchmarks.server import OP, TARGET, WINNERS_PER_FAMILY, publish, started
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.usage.counts import Usage
from kernelpick.core.values import Values, canonical_json
from kernelpick.service.dashboard.rendering import link
from kernelpick.store import Store


def fill(db: str, winners: int) -> dict[str, str]:
    """Gives each page's address."""
    spec, families = shipped().ops[OP], winners // WINNERS_PER_FAMILY
    publish(db, range(families - 1))
    publish(db, range(families - 1, families))
    shapes = (
        spec.shape({"tokens": 1 + n % 100, "hidden": 7168, "experts": 8 * (1 + n // 100)}) for n in range(winners)
    )
    with Store(db) as store:
        store.add_usage([Usage(OP, TARGET, Values(), shape, 0, 1 + n % 977) for n, shape in enumerate(shapes)])
        old, new = (entry.digest for entry in store.history()[-2:])
    family = canonical_json(spec.family({"hidden": 7168, "experts": 8}))
    return {
        "targets": "",
        "families": "families?q=hidden=7168",
        "a family": link("family", op=OP, target=TARGET, family=family),
        "a campaign": "campaign?id=1",
        "snapshots": "snapshots",
        "a diff": link("diff", old=old, new=new),
        "which kernel?": link("which", op=OP, target=TARGET, shape="tokens=7 hidden=7168 experts=8"),
    }


def page_seconds(folder: Path, winners: int) -> dict[str, list[float]]:
    db = str(folder / f"{winners}.db")
    pages = fill(db, winners)
    times: dict[str, list[float]] = {name: [] for name in pages}
    with (
        started(folder / "log", "-m", "kernelpick.cli", "serve", "--port", "0", "--db", db) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}/", timeout=120, trust_env=False) as client,
    ):
        for _ in range(4):
            for name, address in pages.items():
                start = time.perf_counter()
                client.get(address).raise_for_status()
                times[name].append(time.perf_counter() - start)
            time.sleep(2.1)  # Past the time for which the first page is kept.
    return times


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = (page_seconds(Path(folder), winners) for winners in (100, 100_000))
    goals = Goals()
    for name, (first, *rest) in large.items():
        usual, few = statistics.median(rest), statistics.median(small[name][1:])
        print(f"{name}: {1e3 * usual:.0f} ms ({1e3 * first:.0f} at first), and {1e3 * few:.0f} ms with 100")
    goals.at_most("the slowest page, s", max(statistics.median(times[1:]) for times in large.values()), 1)
    goals.exit()


if __name__ == "__main__":
    main()
