"""A user's op and decorated kernel, as they were when their winners were stored."""

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from kernelpick.engines import autotune, tunable
from kernelpick.kernels import Default, Field, Op, Tolerance, Variant

FACTOR = 2


def in_columns(config, x, out):
    """Some columns at a time."""
    for start in range(0, x.shape[1], config["columns"]):
        part = slice(start, start + config["columns"])
        out[:, part] = FACTOR * x[:, part]


def inputs(shape, new):
    size = (shape["tokens"], shape["width"])
    return {"x": new.normal(size, torch.float32), "out": new.output(size, torch.float32)}


TWICE = Op(
    name="twice",
    summary="Twice x.",
    fields=[Field("width")],
    variants=[Variant("in_columns", in_columns, {"columns": [1, 64]})],
    defaults=[Default("in_columns", {})],
    inputs=inputs,
    reference=lambda x, out: {"out": 2 * x.double()},
    tolerance=lambda shape: Tolerance(1e-6, 1e-6),
)


def negate(X, Out, M, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + places, -tl.load(X + places, mask=places < M), mask=places < M)


negated = autotune([triton.Config({"BLOCK": block}) for block in (2, 32)], ["M"])(InterpretedFunction(negate))


@tunable(negated, [{"tokens": 32, "dtypes": "fp32-fp32"}])
def launch(shape, new):
    x = new.normal((shape["tokens"],), torch.float32)
    negated[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, torch.empty_like(x), len(x))
