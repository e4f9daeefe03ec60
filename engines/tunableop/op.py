"""The op that lets TunableOp search, and then holds its pick to our check and to torch's default.

Torch has no list of its solutions, and never replaces one that it has loaded. So a size has one candidate: the pick.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.cuda import tunable

from kernelpick.core.errors import LeftAloneError
from kernelpick.core.spec.op import Default
from kernelpick.core.values import Value, Values
from kernelpick.engines.tunableop import results
from kernelpick.engines.tunableop.fields import FIELDS, NAME, signature_of
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.op import Op, Shape, Variant
from kernelpick.kernels.ops import gemm
from kernelpick.kernels.runtime import hardware

Config = Mapping[str, Any]
# With these values they overrule what torch is told.
_VARIABLES = {"ENABLED": "1", "TUNING": "0", "RECORD_UNTUNED": "1"}
_DENSE = gemm.OP.inputs
_TYPES = {"bf16": "BFloat16", "fp16": "Half"}


def _inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    for name, value in _VARIABLES.items():
        if os.environ.get(f"PYTORCH_TUNABLEOP_{name}") == value:
            raise LeftAloneError(f"PYTORCH_TUNABLEOP_{name}={value} is for the engine. Tune without it")
    given = _DENSE(shape, new)
    for name in ("x", "weight"):
        rows, k = (dense := given[name]).shape
        if padding := shape[f"{name}_padding"]:
            given[name] = dense.new_zeros((rows, k + padding))[:, :k].copy_(dense)
    return given


@contextlib.contextmanager
def _switched_on(searching: bool) -> Iterator[None]:
    """With no file of its own, which it would read from and add to in the working folder."""
    tunable.set_filename(os.devnull)
    tunable.tuning_enable(searching)
    tunable.enable(True)
    try:
        yield
    finally:
        tunable.enable(False)


def _loaded(signature: str) -> dict[str, str]:
    """Each operator's solution."""
    found: Any = tunable.get_results()
    return {operator: solution for operator, own, solution, _ in found if own == signature}


def _search(shape: Shape) -> Iterator[dict[str, Value]]:
    on_gpu = torch.cuda.is_available()
    given = _inputs(shape, Inputs("cuda" if on_gpu else "cpu"))
    bound = (
        8 * torch.finfo(given["x"].dtype).eps
    )  # Wider than our check. It keeps a wrong solution from being the pick.
    tunable.set_numerical_check_tolerances(True, bound, bound)
    tunable.set_rotating_buffer_size(2 * hardware.cache_bytes_of(0) >> 20 if on_gpu else 0)
    with _switched_on(searching=True):
        torch.nn.functional.linear(given["x"], given["weight"], given["bias"])
        found = _loaded(signature_of(shape))
    validators: Any = tunable.get_validators()
    # For some sizes torch adds the bias through its plain GEMM.
    for kind in ["GemmAndBias"] * shape["bias"] + ["Gemm"]:
        if (operator := f"{kind}TunableOp_{_TYPES[shape['dtype']]}_TN") in found:
            yield {**dict(validators), "operator": operator, "solution": found[operator]}
            return
    raise LeftAloneError(f"torch does not give this product to TunableOp as {signature_of(shape)}")


@functools.cache
def _load(config: Values, signature: str) -> None:
    """As an engine does, from a file. A new child does not have what an earlier one found."""
    result = results.Result(config["operator"], signature, config["solution"])
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        file.write(results.write(results.validators_in(config), [result]))
        file.flush()
        if not tunable.read_file(file.name):
            raise NotImplementedError("torch refuses the validators that it was found under")
    if (other := _loaded(signature)[result.operator]) != result.solution:
        raise NotImplementedError(f"this process has loaded {other}")


def _default(config: Config, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


def _solution(config: Config, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    (n, k), paddings = weight.shape, {"x_padding": x.stride(0), "weight_padding": weight.stride(0)}
    shape = {"tokens": len(x), "n": n, "k": k, **{name: stride - k for name, stride in paddings.items()}}
    with _switched_on(searching=False):
        _load(Values(config), signature_of(shape))
        return torch.nn.functional.linear(x, weight, bias)


def _variant(name: str, product: Any, **more: Any) -> Variant:
    """Only a check copies the result to `out`: an engine does not."""

    def run(config: Config, *arguments: Any) -> None:
        arguments[-1].copy_(product(config, *arguments))

    run.repeatable = product  # type: ignore[attr-defined]
    return Variant(name, run, supports="backend != 'cpu'", **more)


def make_op() -> Op:
    return replace(
        gemm.OP,
        name=NAME,
        summary="torch's linear layer, under the solution that its TunableOp finds for each size.",
        fields=FIELDS,
        variants=[
            _variant("tunableop", _solution, configs=_search, needs="torch.cuda.tunable"),
            _variant("default", _default),
        ],
        defaults=[Default("default", {})],
        incumbent="default",
        inputs=_inputs,
        examples=(),
        has_ranges=False,
    )


OP = make_op() if torch.version.cuda or torch.version.hip else None
