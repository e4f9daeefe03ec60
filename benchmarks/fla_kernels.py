"""Two of fla-core's kernels under our decorator, with their own bodies, configs and launchers."""

from __future__ import annotations

from typing import Any

import torch
from fla.modules.norm import l2norm
from fla.ops.utils import cumsum
from torch import Tensor

from kernelpick.engines import autotune, tunable
from kernelpick.kernels import Inputs

CHUNK = 64

# What changing each kernel's decorator in fla's source would do. The second has `@triton.heuristics` outside it.
theirs = {"l2norm": l2norm.l2norm_fwd_kernel, "cumsum": cumsum.chunk_local_cumsum_vector_kernel.fn}
ours = {name: autotune(kernel.configs, kernel.keys, tokens="T")(kernel.fn) for name, kernel in theirs.items()}


def use(kernels: dict[str, Any]) -> None:
    l2norm.l2norm_fwd_kernel, cumsum.chunk_local_cumsum_vector_kernel.fn = kernels["l2norm"], kernels["cumsum"]


use(ours)


def normalised(x: Tensor, eps: float = 1e-6) -> dict[str, Tensor]:
    rstd = (x.double().square().sum(1) + eps).rsqrt()
    return {"y": x * rstd[:, None], "rstd": rstd}


def summed(gates: Tensor) -> Tensor:
    return torch.cat([chunk.double().cumsum(1) for chunk in gates.split(CHUNK, 1)], 1)


@tunable(ours["l2norm"], [{"tokens": 37, "D": 128, "dtypes": "fp16-fp16-fp32"}], reference=normalised)
def normalise(shape: Any, new: Inputs) -> None:
    l2norm.l2norm_fwd(new.normal((shape["tokens"], shape["D"]), shape["dtypes"][0]))


GATES = {"B": 1, "H": 2, "S": 64, "BT": CHUNK, "IS_VARLEN": False, "REVERSE": False, "dtypes": "fp32-fp32"}


# It has no reference, so its configs are checked against the first one's output.
@tunable(ours["cumsum"], [{"tokens": 70, **GATES}])
def accumulate(shape: Any, new: Inputs) -> None:
    gates = new.normal([shape[name] for name in ("B", "tokens", "H", "S")], shape["dtypes"][0])
    cumsum.chunk_local_cumsum_vector(gates, shape["BT"], reverse=shape["REVERSE"])
