"""Two of fla-core's kernels, unchanged, tuned by `kernelpick tune --module` and served through the decorator.

On a GPU each is then timed beside what fla's own autotuner picks. With TRITON_INTERPRET=1 it runs on a CPU, at
small sizes, where the times say nothing of a GPU.
Needs `pip install fla-core==0.6.2`.
"""

from __future__ import annotations

import functools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from benchmarks.goals import Goals
from benchmarks.judge import check, cold_count, require_gpu, side_by_side
from kernelpick import kernels
from kernelpick.cli.tune_report import print_report
from kernelpick.resolver import Resolver
from kernelpick.store import Store
from kernelpick.tuner import Campaign, Workload, tune

try:
    from benchmarks import fla_kernels as fla
except ImportError as error:
    sys.exit(f"error: {error}\n{__doc__}")

INTERPRETED = triton.knobs.runtime.interpret
DEVICE, HEADS, TOKENS = ("cpu", 1, [8, 70]) if INTERPRETED else ("cuda", 32, [64, 1024, 16384])
GATES = fla.GATES | {"H": HEADS}
MAX_COPIES = 128
TOLERANCE = kernels.Tolerance(2**-8, 2**-10)


def case(name: str, tokens: int) -> tuple[Tensor, Callable[[Tensor], Tensor], Tensor]:
    """An input, fla's function, and the wanted output."""
    new = kernels.Inputs(DEVICE, tokens)
    if name == "l2norm":
        x = new.normal((tokens, 128), torch.float16)
        return x, lambda x: fla.l2norm.l2norm_fwd(x)[0], fla.normalised(x)["y"]
    gates = new.normal((1, tokens, HEADS, GATES["S"]), torch.float32)
    return gates, lambda gates: fla.cumsum.chunk_local_cumsum_vector(gates, fla.CHUNK), fla.summed(gates)


def through(decorated: dict[str, Any], run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    fla.use(decorated)
    return run(x)


def host_us(run: Callable[[], object], calls: int = 200) -> float:
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return min(times)


def tune_and_publish(folder: Path) -> Path:
    family = {name: value for name, value in GATES.items() if name != "dtypes"}
    workloads = [
        Workload(op=fla.normalise.name, shape={"D": 128}, tokens=TOKENS),
        Workload(op=fla.accumulate.name, shape=family, tokens=TOKENS),
    ]
    campaign = Campaign(name="fla", budget="3m" if INTERPRETED else "90s", workloads=workloads)
    print_report(tune(campaign, folder / "fla.db", modules=[fla.__file__], devices="cpu" if INTERPRETED else 0))
    with Store(folder / "fla.db") as store:
        (folder / "winners.json").write_text(store.live_snapshot().to_json())
    return folder / "winners.json"


def main() -> None:
    if not INTERPRETED:
        require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        kernels.use_resolver(Resolver(tune_and_publish(Path(folder))))
    served, ratios, host_ratios = [], [], []
    for name, kernel in fla.ours.items():
        for tokens in TOKENS:
            x, run, wanted = case(name, tokens)
            sides = {"ours": functools.partial(through, fla.ours, run)}
            check(f"{name} at {tokens} tokens", TOLERANCE, sides["ours"](x), wanted)
            choice = kernel.choice
            served.append(choice.match == "exact" and not choice.stale)
            print(f"{name} at {tokens}: {choice.match}, {choice.evidence}, {choice.variant}, {dict(choice.config)}")
            if INTERPRETED:
                continue
            sides["theirs"] = functools.partial(through, fla.theirs, run)
            check(f"fla's {name} at {tokens} tokens", TOLERANCE, sides["theirs"](x), wanted)
            times = side_by_side(sides, [x.clone() for _ in range(min(cold_count(x.nbytes), MAX_COPIES))], laps=2)
            ratios.append(times["ours"] / times["theirs"])
            print(f"  {times['ours']:.2f} us; with fla's pick, made at {TOKENS[0]} tokens, {times['theirs']:.2f} us")
            if tokens == TOKENS[0]:
                ours, theirs = (host_us(functools.partial(sides[side], x)) for side in ("ours", "theirs"))
                host_ratios.append(ours / theirs)
                print(f"  a call takes the host {ours:.1f} us; with fla's decorator {theirs:.1f} us")
    goals = Goals()
    if not INTERPRETED:  # A rehearsal promotes nothing.
        goals.at_least("share of sizes served by their own winner", sum(served) / len(served), 1)
        goals.at_most("our time over that of fla's pick, at worst", max(ratios), 1.03)
        goals.at_most("our host time over fla's, at worst", max(host_ratios), 1)
    goals.exit()


if __name__ == "__main__":
    main()
