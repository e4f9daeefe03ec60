"""vLLM's fused-MoE kernel: tunes it, exports the winners, and times them against the configs that vLLM ships.

Both sides' configs are read by vLLM's own loader, and launched by its unchanged launcher and kernel, all run from
its Python files. Both get our sorting of the tokens, made beforehand. A time is that of a layer's two projections.
Each call in a graph has its own routing and cold weights, the same for both sides.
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
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks.goals import Goals
from benchmarks.judge import check, cold_count, require_gpu, side_by_side
from kernelpick.core.hardware.target import Target
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.values import Values, spell
from kernelpick.engines.vllm.triton_moe import problem
from kernelpick.engines.vllm.triton_moe.definition import make_op
from kernelpick.engines.vllm.triton_moe.fields import NAME, TOKENS
from kernelpick.engines.vllm.triton_moe.files import tuned_files
from kernelpick.engines.vllm.triton_moe.installation import installed
from kernelpick.engines.vllm.triton_moe.launch import launcher, this_device
from kernelpick.engines.vllm.triton_moe.loader import Config, Loader
from kernelpick.engines.vllm.triton_moe.stand_ins import Platform
from kernelpick.kernels import Inputs, Op
from kernelpick.store import Store

FAMILIES = {
    "bf16": {"model_dim": 2048, "inter_dim": 512, "experts": 128, "top_k": 8},
    # Qwen3-Next-80B over two ranks.
    "fp8": {"model_dim": 2048, "inter_dim": 256, "experts": 512, "top_k": 10, "dtype": "fp8_block"},
}
OP_MODULE = "kernelpick.engines.vllm.triton_moe.op"
LIMIT_S = 180
ROUTINGS = 8
SEED = 1000  # The tuner times on seed 0.


def tune_and_export(family: Values, sizes: list[int], budget: str, folder: Path) -> tuple[float, Snapshot]:
    """With an empty database. Gives the seconds that tuning took, its start included."""
    campaign, db = folder / "campaign.yaml", folder / "tuning.db"
    workload = {"op": NAME, "shape": dict(family), "tokens": sizes}
    campaign.write_text(yaml.safe_dump({"budget": budget, "timeout": "2m", "workloads": [workload]}))
    command = ["-m", "kernelpick.cli", "tune", str(campaign), "--db", str(db), "--module", OP_MODULE]
    start = time.monotonic()
    subprocess.run([sys.executable, *command], check=False)
    seconds = time.monotonic() - start
    with Store(db) as store:
        snapshot = store.compose()
    files, notes = tuned_files(snapshot, None)
    for name, text in files.items():
        (folder / name).write_text(text)
    print(f"tuned in {seconds:.0f} s, and wrote", *files, *notes, sep="\n  ", flush=True)
    return seconds, snapshot


def misread(snapshot: Snapshot, target: Target, family: Values, ours: Loader, theirs: Loader) -> int:
    """At how many sizes vLLM's loader gives, from the export, another config than the one that won there."""
    wrong = 0
    for tokens in range(1, 8193):
        shape = Values(family, tokens=tokens)
        choice = lookup(snapshot, snapshot.ops[NAME], target, shape)
        variant = "shipped" if choice.match == "near" else choice.variant
        own = theirs.heuristic if variant == "heuristic" else theirs.chosen
        wrong += ours.chosen(shape) != (dict(choice.config) if variant == "tuned" else own(shape))
    return wrong


def time_size(
    op: Op, launch: Callable[..., None], shape: Values, configs: dict[str, Config], device: str
) -> dict[str, float]:
    new = Inputs(device, SEED + shape["tokens"])
    given = op.inputs(shape, new)
    wanted = op.reference(**given)
    for side, config in configs.items():
        for name in wanted:
            given[name].fill_(torch.nan)
        launch(config, **given)
        for name, value in wanted.items():
            check(f"{side}'s {name} at {shape['tokens']} tokens", op.tolerance(shape), given[name], value)
    cold = [name for name in op.cold if given[name] is not None]
    copies = [{name: given[name].clone() for name in cold} for _ in range(cold_count(op.bytes_read(given)))]
    count = len(copies) * -(ROUTINGS // -len(copies))
    turns = [given | copies[turn % len(copies)] | problem.routing(shape, new) for turn in range(count)]

    def run(config: Config, turn: dict[str, Any]) -> None:
        launch(config, **turn)

    contenders = {side: functools.partial(run, config) for side, config in configs.items()}
    return side_by_side(contenders, turns, laps=max(1, 8 // shape["tokens"]))


def judge(goals: Goals, root: Path, name: str, sizes: list[int], budget: str, folder: Path) -> None:
    platform = Platform(this_device)
    op, theirs = make_op(root, platform), Loader(root, platform)
    family = op.spec.family(FAMILIES[name])
    print(f"\n{spell(family)}", flush=True)
    if not theirs.keys(family):
        print(f"vLLM ships no file for this on {platform.get_device_name()}, so its side is its heuristic")
    seconds, snapshot = tune_and_export(family, sizes, budget, folder)
    if not any(folder.glob("*.json")):
        sys.exit("nothing was exported")
    ours, launch = Loader(root, platform, folder), launcher(root, platform, any_count=False)
    print("tokens  vLLM us  ours us  speed-up  our config")
    speedups = []
    for tokens in sizes:
        shape = Values(family, tokens=tokens)
        configs = {"vLLM": theirs.chosen(shape), "ours": ours.chosen(shape)}
        times = time_size(op, launch, shape, configs, "cuda")
        speedups.append(times["vLLM"] / times["ours"])
        config = "vLLM's" if configs["ours"] == configs["vLLM"] else spell(configs["ours"]).replace("_SIZE", "")
        print(f"{tokens:6}{times['vLLM']:9.1f}{times['ours']:9.1f}{speedups[-1]:9.3f}x  {config}", flush=True)
    goals.at_most("seconds of tuning", seconds, LIMIT_S)
    goals.at_least("geometric mean of the speed-ups", statistics.geometric_mean(speedups), 1.0)
    goals.at_most("our time over vLLM's, at worst", 1 / min(speedups), 1.03)
    goals.at_most(
        "sizes up to 8192 that vLLM's loader misreads", misread(snapshot, platform.target, family, ours, theirs), 0
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=list(FAMILIES))
    parser.add_argument("--budget", default="160s", help="for tuning each shape")
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--vllm", type=Path, help="a folder that holds vLLM's files in vllm/, if it is not installed")
    parser.add_argument("--keep", type=Path, help="a new folder for the databases and the exports")
    options = parser.parse_args()
    if options.vllm:  # For the tuner's children too.
        sys.path.insert(0, place := str(options.vllm.resolve()))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [place, os.environ.get("PYTHONPATH")]))
    if (root := installed()) is None:
        sys.exit("this benchmark needs vLLM: install it, or unpack its wheel and name that folder with --vllm")
    require_gpu()
    print(f"vLLM's loader, launcher and kernel from {root}, with our sorting for both sides")
    goals = Goals()
    with tempfile.TemporaryDirectory() as scratch:
        # So that the time of tuning includes every compilation.
        os.environ["TRITON_CACHE_DIR"] = str(Path(scratch, "triton"))
        for name in [options.only] if options.only else FAMILIES:
            (folder := Path(options.keep or scratch, name)).mkdir(parents=True)
            judge(goals, root, name, options.tokens, options.budget, folder)
            torch.cuda.empty_cache()
    goals.exit()


if __name__ == "__main__":
    main()
