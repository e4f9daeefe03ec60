"""TunableOp's loop with the real torch: it records its misses, we tune and export, and a new process loads our file.

Then each layer is timed there with TunableOp on and off. On CUDA, torch 2.11 has no solution but `Default`: that
shows the loop, and no gain is to be had.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.cuda import tunable
from torch.nn import functional

from benchmarks.goals import Goals
from benchmarks.judge import check, cold_copies, require_gpu, side_by_side
from kernelpick.kernels import Inputs, Tolerance

# Each is n, k, whether it has a bias, and the padding of its input's rows.
LAYERS = [(6144, 4096, False, 0), (5120, 2880, True, 0), (3072, 1536, False, 576)]
TOKENS = [1, 24, 256, 2048]


def calls(sizes: list[int], device: str) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    new = Inputs(device, seed=1000)
    for n, k, has_bias, padding in LAYERS:
        weight, bias = new.normal((n, k), torch.bfloat16, k**-0.5), new.normal((n,), torch.bfloat16)
        for tokens in sizes:
            yield new.normal((tokens, k + padding), torch.bfloat16)[:, :k], weight, bias if has_bias else None


def linear(is_on: bool, x: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor:
    tunable.enable(is_on)
    return functional.linear(x, weight, bias)


def serve(sizes: list[int], untuned: Path, device: str) -> None:
    goals, speedups = Goals(), []
    print("     n     k  tokens  default us  ours us  speed-up")
    for x, weight, bias in calls(sizes, device):
        wanted = x.double() @ weight.double().T + (0 if bias is None else bias.double())
        check(f"the product at {len(x)} tokens", Tolerance(2**-6, 2**-7, 1.0), linear(True, x, bias, weight), wanted)
        times = side_by_side(
            {on: functools.partial(linear, on, x, bias) for on in (False, True)}, cold_copies(weight), 4
        )
        speedups.append(times[False] / times[True])
        print(f"{len(weight):6}{x.shape[1]:6}{len(x):8}{times[False]:12.1f}{times[True]:9.1f}{speedups[-1]:9.3f}x")
    loaded = {(operator, signature): solution for operator, signature, solution, _ in tunable.get_results()}
    missed = [tuple(line.split(",")[:2]) for line in untuned.read_text().splitlines()]
    print(*(f"{' '.join(key)}: {loaded.get(key, 'no row')}" for key in missed), sep="\n")
    print(f"geometric mean of the speed-ups: {statistics.geometric_mean(speedups):.3f}")
    goals.at_least("recorded calls for which torch loaded a row of ours", len(loaded.keys() & missed), len(missed) / 2)
    goals.at_most("rows for calls that torch did not record", len(loaded.keys() - missed), 0)
    goals.at_most("our time over the default's, at worst", 1 / min(speedups), 1.03)
    goals.exit()


def run(*arguments: object, **settings: object) -> int:
    variables = {f"PYTORCH_TUNABLEOP_{name}": str(value) for name, value in settings.items()}
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], env=os.environ | variables, check=False
    ).returncode


def loop(sizes: list[int], folder: Path) -> int:
    own, plan, db = [__spec__.name, "--tokens", *sizes], folder / "plan.yaml", folder / "tuning.db"
    untuned, start = folder / "untuned0.csv", time.monotonic()
    return (
        run(*own, "--record", ENABLED=1, TUNING=0, RECORD_UNTUNED=1, UNTUNED_FILENAME=folder / "untuned.csv")
        or run("kernelpick.cli", "plan", untuned, "--engine", "tunableop", "-o", plan)
        or run("kernelpick.cli", "tune", plan, "--db", db)
        or run("kernelpick.cli", "export", "--format", "tunableop", "-o", folder / "export", "--db", db)
        or print(f"recorded, tuned and exported in {time.monotonic() - start:.0f} s", flush=True)
        or run(*own, "--serve", untuned, TUNING=0, FILENAME=folder / "export" / "tunableop_results%d.csv")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--keep", type=Path, help="a new folder for the database and the export")
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.record:
        for call in calls(options.tokens, "cuda"):
            functional.linear(*call)
    elif options.serve:
        serve(options.tokens, options.serve, "cuda")
    else:
        require_gpu()
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(options.keep or scratch, "run").absolute()).mkdir(parents=True)
            sys.exit(loop(options.tokens, folder))


if __name__ == "__main__":
    main()
