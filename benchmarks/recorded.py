"""`record`, `tune` and `override` on liger-kernel's layers, forward and backward: each kernel's time, and the results.

RoPE and SwiGLU's backward work in place, RMSNorm's backward has one tensor as two arguments, and the backward of
the embedding and of GroupNorm use atomics.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from liger_kernel import ops
from torch import Tensor

from benchmarks.judge import check, require_gpu
from kernelpick import kernels
from kernelpick.engines import override
from kernelpick.engines.comparison.probes import Profile
from kernelpick.engines.decorator.tolerances import usual_tolerance
from kernelpick.resolver import Resolver

TOKENS, HIDDEN, STEPS = 4096, 4096, 30


def step() -> dict[str, Tensor]:
    """Each layer's outputs and gradients, from the same inputs every time."""
    new, found = kernels.Inputs("cuda"), {}

    def normal(*size: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return new.normal(size, dtype).requires_grad_()

    def run(name: str, layer: Callable[..., Any], *inputs: Tensor) -> None:
        outputs = layer(*(tensor.clone() for tensor in inputs))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        found.update({f"{name}'s output {at}": own.detach().clone() for at, own in enumerate(outputs)})
        gradients = torch.autograd.grad(outputs, inputs, [new.normal(own.shape, own.dtype) for own in outputs])
        found.update({f"{name}'s gradient {at}": own for at, own in enumerate(gradients)})

    angles, ids = new.normal((1, TOKENS, 128), torch.bfloat16), torch.arange(TOKENS, device="cuda") * 7 % 1000
    heads = (normal(1, TOKENS, count, 128).transpose(1, 2) for count in (32, 8))
    run("RoPE", lambda q, k: ops.LigerRopeFunction.apply(q, k, angles.cos(), angles.sin()), *heads)
    run("RMSNorm", lambda *own: ops.LigerRMSNormFunction.apply(*own, 1e-6), normal(TOKENS, HIDDEN), normal(HIDDEN))
    run("SwiGLU", ops.LigerSiLUMulFunction.apply, normal(TOKENS, 14336), normal(TOKENS, 14336))
    table = normal(1000, HIDDEN, dtype=torch.float32)
    run("the embedding", lambda own: ops.LigerEmbeddingFunction.apply(own, ids), table)
    images = (normal(*size, dtype=torch.float32) for size in ((32, 128, 1024), (128,), (128,)))
    run("GroupNorm", lambda *own: ops.LigerGroupNormFunction.apply(*own, 128, 32, 1e-6), *images)
    return found


def kernel_times_us() -> dict[str, float]:
    profile, times = Profile("cuda"), defaultdict(list)
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()
    for name, _, duration_ns in profile.stop():
        times[name].append(duration_ns / 1e3)
    return {name: statistics.median(own) for name, own in times.items()}


def kernelpick(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "kernelpick.cli", *map(str, arguments)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="60s")
    options = parser.parse_args()
    require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        recording, db, winners = (Path(folder, name) for name in ("recording", "tuned.db", "winners.json"))
        kernelpick("record", "-o", recording, "--", sys.executable, "-c", f"import {__spec__.name} as own; own.step()")
        kernelpick("tune", recording, "--module", "liger_kernel", "--budget", options.budget, "--db", db)
        kernelpick("export", "--format", "snapshot", "-o", winners, "--db", db)
        kernels.use_resolver(Resolver(str(winners)))
    wanted, stock_us = step(), kernel_times_us()
    overridden = [name.rpartition(".")[2] for name in override()]
    if not overridden:
        sys.exit("no kernel has a winner")
    results, tuned_us = step(), kernel_times_us()
    for name, result in results.items():
        check(name, usual_tolerance([result.dtype]), result, wanted[name])
    print(f"\nAll {len(results)} outputs and gradients match stock's.\n{'kernel':32}  stock us  tuned us  speed-up")
    for name in overridden:
        print(f"{name:32}{stock_us[name]:10.1f}{tuned_us[name]:10.1f}{stock_us[name] / tuned_us[name]:9.2f}x")


if __name__ == "__main__":
    main()
