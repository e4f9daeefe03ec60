"""`kernelpick tune` against `@triton.autotune`: one GEMM family, the same kernel and configs, empty compile caches.

Each side is a new process, timed from start to exit. The decorator tunes one kernel, so the space has no split
along K, and it is given our pruning rule, so both sides choose from the same configs at each size. Our side has
no warm start, and its time includes its checks, finals and crossovers. Only its Triton picks are compared.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import triton

from benchmarks import gemm_family
from benchmarks.gemm_family import FAMILY, candidate_of
from benchmarks.goals import Goals
from benchmarks.judge import require_gpu
from kernelpick import kernels
from kernelpick.core.values import Candidate
from kernelpick.kernels.ops.gemm import OP
from kernelpick.kernels.runtime import hardware
from kernelpick.kernels.shared.matmul.device import matmul_tiles
from kernelpick.tuner.campaign.plan import FamilyPlan
from kernelpick.tuner.executors.builder import core_count
from kernelpick.tuner.search.space import FamilySpace

TOKENS = [16, 64, 256, 1024]
SPACE = {
    "block_m": [16, 32, 64, 128],
    "block_n": [32, 64, 128, 256],
    "block_k": [32, 64, 128],
    "num_warps": [4, 8],
    "num_stages": [3, 4, 6],
    "group_m": [1],
    "split_k": [1],
}


def spaces() -> dict[int, list[Candidate]]:
    space = FamilySpace(FamilyPlan(OP.spec, FAMILY, ["matrix_unit"], SPACE), hardware.target_of(0), 0)
    return {tokens: [space.candidate(row) for row in space.at(tokens).rows] for tokens in TOKENS}


def run_decorator() -> None:
    """Prints the decorator's pick at each size."""
    by_size, configs = spaces(), {}
    for candidate in dict.fromkeys(c for candidates in by_size.values() for c in candidates):
        config = candidate.config
        constants = {name.upper(): config[name] for name in ("block_m", "block_n", "block_k", "group_m")}
        configs[candidate] = triton.Config(constants, num_warps=config["num_warps"], num_stages=config["num_stages"])

    def prune(_: Any, arguments: dict[str, Any], **__: Any) -> list[Any]:
        return [configs[candidate] for candidate in by_size[arguments["M"]]]

    kernel = triton.jit(matmul_tiles.fn, do_not_specialize=["M", "round_to_bf16"])
    tuned = triton.autotune(list(configs.values()), key=["M"], prune_configs_by={"early_config_prune": prune})(kernel)
    picks, n, k = {}, FAMILY["n"], FAMILY["k"]
    for tokens in TOKENS:
        x, weight, _, out = OP.inputs({**FAMILY, "tokens": tokens}, kernels.Inputs("cuda")).values()
        launch = tuned[lambda meta: (triton.cdiv(meta["M"], meta["BLOCK_M"]) * triton.cdiv(n, meta["BLOCK_N"]),)]
        launch(x, weight, None, out, tokens, k, k, False, N=n, K=k, SPLITS=1, OVERLAP=False)
        pick = next(candidate for candidate, config in configs.items() if config is tuned.best_config)
        picks[tokens] = {"variant": pick.variant, "config": pick.config}
    print(json.dumps(picks))


def binaries(cache: Path) -> int:
    return sum(path.suffix in (".cubin", ".hsaco") for path in cache.glob("*/matmul_tiles.*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--decorator", action="store_true", help="run only the decorator's side")
    if parser.parse_args().decorator:
        run_decorator()
        return
    require_gpu()
    by_size = spaces()
    configs = len({candidate for candidates in by_size.values() for candidate in candidates})
    print(f"{configs} configs; at tokens {TOKENS}: {[len(candidates) for candidates in by_size.values()]}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workload = {"tokens": TOKENS, "variants": ["matrix_unit"], "space": SPACE}
        report, our_s = gemm_family.tune(folder / "ours.db", workload, folder / "ours", warm_start=False)
        print(
            f"kernelpick:      {our_s:6.1f} s, {binaries(folder / 'ours')} compiled on {core_count()} cores", flush=True
        )
        picks, their_s = gemm_family.timed_process(["-m", "benchmarks.autotune", "--decorator"], folder / "theirs")
        print(f"triton.autotune: {their_s:6.1f} s, {binaries(folder / 'theirs')} compiled on one")
        finalists = gemm_family.finalists(folder / "ours.db")

    print("tokens  decorator us  our Triton pick us  our winner us")
    ratios = []
    for size in report["sizes"]:
        tokens, winner = size["tokens"], candidate_of(size)
        theirs = candidate_of(picks[str(tokens)])
        ours = next(c for c in (winner, *finalists[tokens]) if c.variant == "matrix_unit")
        times = gemm_family.retime(tokens, [theirs, ours, winner])
        ratios.append(times[ours] / times[theirs])
        print(f"{tokens:6}{times[theirs]:14.2f}{times[ours]:20.2f}{times[winner]:15.2f} ({winner.variant})")
    goals = Goals()
    goals.at_least("configs", configs, 200)
    goals.at_least("times less wall time", their_s / our_s, 10)
    goals.at_most("our pick over the decorator's, at worst", max(ratios), 1.03)
    goals.exit()


if __name__ == "__main__":
    main()
