"""AITER's Triton blockscale GEMM: tunes it, exports its JSON, and times what AITER's own loader then picks.

AITER is imported for real, from a copy of its folder with the export laid over it. On AMD the other side is the config
that it ships. It ships none for NVIDIA, so there the other side is the faster of those for gfx950 and gfx942.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

from benchmarks.goals import Goals
from benchmarks.judge import check, cold_copies, require_gpu, side_by_side
from kernelpick.core.hardware.target import Target
from kernelpick.core.values import spell
from kernelpick.engines.aiter.triton_gemm.definition import make_op
from kernelpick.engines.aiter.triton_gemm.source import MODULE, NAME, installed, loader
from kernelpick.engines.vllm.triton_moe.problem import fp8_on
from kernelpick.kernels import Inputs
from kernelpick.kernels.authoring.launch import triton
from kernelpick.kernels.runtime import hardware

# Two of DeepSeek-V3's projections.
SHAPES = [(7168, 2048), (2112, 7168)]
TOKENS = [1, 16, 64, 256, 1024, 4096]
SEED = 1000  # The tuner times on seed 0.


def tune_and_export(sizes: list[int], budget: str, folder: Path) -> Path:
    workloads = [{"op": NAME, "shape": {"N": n, "K": k}, "tokens": sizes} for n, k in SHAPES]
    (campaign := folder / "campaign.yaml").write_text(yaml.safe_dump({"budget": budget, "workloads": workloads}))
    start = time.monotonic()
    for command in (["tune", campaign], ["export", "--format", "aiter", "-o", folder / "export"]):
        subprocess.run([sys.executable, "-m", "kernelpick.cli", *command, "--db", folder / "tuning.db"], check=True)
    print(f"tuned and exported in {time.monotonic() - start:.0f} s", flush=True)
    return folder / "export" / "triton"


def aiter_with(export: Path, root: Path, scratch: Path) -> ModuleType:
    shutil.copytree(root, scratch / "aiter", ignore=shutil.ignore_patterns("build", "*.so", "*.csv"))
    shutil.copytree(export, scratch / "aiter/ops/triton/configs", dirs_exist_ok=True)
    os.environ["AITER_TRITON_ONLY"] = "1"
    sys.path.insert(0, str(scratch))
    return importlib.import_module(MODULE)


def time_size(aiter: ModuleType, root: Path, target: Target, m: int, n: int, k: int, device: str) -> dict[str, float]:
    op, shape = make_op(root, lambda: target), {"tokens": m, "N": n, "K": k}
    given = op.inputs(shape, Inputs(device, SEED + m))
    wanted = op.reference(**given)["out"]
    x, w = (given[name].view(fp8_on(target.arch)) for name in "xw")

    def run(config: dict[str, Any] | None, weight: Any) -> Any:
        return aiter.gemm_a8w8_blockscale(x, weight, given["x_scale"], given["w_scale"], config=config and dict(config))

    lenders = [target.arch] if target.backend == "hip" else ["gfx950", "gfx942"]
    configs = {"ours": None} | {arch: loader(root, lambda: target, arch)(m, n, k) for arch in lenders}
    contenders = {}
    for side, config in configs.items():
        try:
            check(f"{side} at {spell(shape)}", op.tolerance(shape), run(config, w), wanted)
            contenders[side] = functools.partial(run, config)
        except triton.OutOfResources:
            print(f"{side}'s config does not fit this GPU at {spell(shape)}")
    return side_by_side(contenders, cold_copies(w), laps=2)


def judge(root: Path, target: Target, export: Path, sizes: list[int], scratch: Path, device: str) -> None:
    aiter, goals, speedups, misread = aiter_with(export, root, scratch), Goals(), [], 0
    for n, k in SHAPES:
        table = json.loads(next(export.rglob(f"*-N={n}-K={k}.json")).read_text())
        print(f"\nN={n} K={k}\ntokens  AITER us  ours us  speed-up  the config that AITER loaded")
        for m in sizes:
            loaded, _ = aiter._get_config(m, n, k, backend="triton")
            misread += loaded != next(c for key, c in table.items() if key == "any" or m <= int(key.split("_")[2]))
            times = time_size(aiter, root, target, m, n, k, device)
            ours, theirs = times.pop("ours"), min(times.values())
            speedups.append(theirs / ours)
            config, sides = spell(loaded).replace("_SIZE", ""), spell({s: round(us, 1) for s, us in times.items()})
            print(f"{m:6}{theirs:10.1f}{ours:9.1f}{speedups[-1]:9.3f}x  {config}  ({sides})", flush=True)
    goals.at_least("geometric mean of the speed-ups", statistics.geometric_mean(speedups), 1.0)
    goals.at_most("our time over AITER's, at worst", 1 / min(speedups), 1.03)
    goals.at_most("sizes at which AITER's loader gives another config than the export's", misread, 0)
    goals.exit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--budget", default="150s", help="for tuning both shapes")
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--aiter", type=Path, help="a checkout of AITER, if it is not installed")
    parser.add_argument("--keep", type=Path, help="a new folder for the database and the export")
    options = parser.parse_args()
    if options.aiter:  # For the tuner's children too.
        sys.path.insert(0, place := str(options.aiter.resolve()))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [place, os.environ.get("PYTHONPATH")]))
    if (root := installed()) is None:
        sys.exit("this benchmark needs AITER: install it, or name its checkout with --aiter")
    require_gpu()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(options.keep or scratch, "run")).mkdir(parents=True)
        export = tune_and_export(options.tokens, options.budget, folder)
        judge(root, hardware.target_of(0), export, options.tokens, Path(scratch), "cuda")


if __name__ == "__main__":
    main()
