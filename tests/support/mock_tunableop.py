"""TunableOp's compiled half on the CPU, below torch's real Python, and our op made legal there. Use it as `--module`.

As in torch, a file loads only under the same validators, and a loaded solution is never replaced.
"""

import functools
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch

from kernelpick.engines.tunableop import op

VALIDATORS = {"PT_VERSION": "2.13.0", "HIPBLASLT_VERSION": "100200-2a38"}
# What the search finds for each count of tokens.
FOUND = {1: "Gemm_Hipblaslt_11", 8: "Gemm_Rocblas_-8", 12: "Gemm_Wrong_1", 16: "Gemm_Slow_1"}
_SECONDS = {"Default": 0.004, "Gemm_Slow_1": 0.012}
_linear = torch.nn.functional.linear
state = SimpleNamespace(enable=False, tuning_enable=True, results={})


def linear(x, weight, bias=None):
    (n, k), kind = weight.shape, "Gemm" if bias is None or len(x) == 1 else "GemmAndBias"
    key = f"{kind}TunableOp_BFloat16_TN", f"tn_{n}_{len(x)}_{k}_ld_{weight.stride(0)}_{x.stride(0)}_{n}"
    if state.enable and state.tuning_enable:
        state.results.setdefault(key, FOUND[len(x)])
    solution = state.results.get(key, "Default") if state.enable else "Default"
    time.sleep(_SECONDS.get(solution, 0))
    return _linear(x, weight, bias) + ("Wrong" in solution)


def read_file(name):
    rows = [line.split(",") for line in Path(name).read_text().splitlines()]
    is_valid = {row[1]: row[2] for row in rows if row[0] == "Validator"} == VALIDATORS
    for row in (row for row in rows if is_valid and row[0] != "Validator"):
        state.results.setdefault((row[0], row[1]), row[2])
    return is_valid


def install():
    functions = {name: functools.partial(setattr, state, name) for name in ("enable", "tuning_enable")}
    functions |= {"read_file": read_file, "get_validators": lambda: tuple(VALIDATORS.items())}
    functions["get_results"] = lambda: tuple((*key, solution, 0.0) for key, solution in state.results.items())
    functions |= {"set_filename": lambda name, numbered: None, "set_rotating_buffer_size": lambda megabytes: None}
    functions["set_numerical_check_tolerances"] = lambda enable, atol, rtol: None
    for name, function in functions.items():
        setattr(torch._C, f"_cuda_tunableop_{name}", function)
    torch.nn.functional.linear = linear


def on_cpu(real):
    return replace(real, variants=[replace(variant, supports="True") for variant in real.variants])


install()
OP = on_cpu(op.make_op())
