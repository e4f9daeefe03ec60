"""The built-in ops with AITER's variants made legal on the CPU, and everything else made slow."""

import time
from dataclasses import replace

from kernelpick.kernels.registry import builtin_ops


def slowed(run):
    def slow(*arguments):
        time.sleep(0.03)
        run(*arguments)

    return slow


def on_cpu(op):
    variants = [
        replace(v, supports=v.supports.replace("backend == 'hip'", "True").replace("wave_size == 64", "True"))
        if v.needs
        else replace(v, run=slowed(v.run))
        for v in op.variants
    ]
    return replace(op, name=f"cpu_{op.name}", variants=variants)


GEMM, MOE = (on_cpu(builtin_ops()[name]) for name in ("gemm", "moe_experts"))
