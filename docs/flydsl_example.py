"""A FlyDSL kernel as a variant: `kernelpick screen CAMPAIGN --target gfx950 --module docs/flydsl_example.py`."""

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch

from kernelpick.kernels import Default, Field, Op, Tolerance, Variant


@flyc.kernel
def add_rows(x: fx.Tensor, y: fx.Tensor, out: fx.Tensor, lanes: fx.Constexpr[int], steps: fx.Constexpr[int]):
    row = fx.block_idx.x
    for step in fx.range_constexpr(steps):
        column = fx.thread_idx.x + step * lanes
        out[row, column] = x[row, column] + y[row, column]


@flyc.jit
def launch(
    x: fx.Tensor, y: fx.Tensor, out: fx.Tensor, rows: fx.Int32, lanes: fx.Constexpr[int], steps: fx.Constexpr[int],
    stream: fx.Stream,
):  # fmt: skip
    add_rows(x, y, out, lanes, steps).launch(grid=(rows, 1, 1), block=(lanes, 1, 1), stream=stream)


def one_row_each(config, x, y, out):
    # A launch on another stream would be missing from a GPU graph.
    stream = fx.Stream(torch.cuda.current_stream() if x.is_cuda else None)
    launch(x, y, out, len(x), config["lanes"], x.shape[1] // config["lanes"], stream)


def inputs(shape, new):
    size = shape["tokens"], shape["width"]
    return {name: new.normal(size, torch.float32) for name in "xy"} | {"out": new.output(size, torch.float32)}


ADD = Op(
    name="residual_add",
    summary="The sum of two [tokens, width] tensors, in fp32.",
    fields=[Field("width")],
    variants=[
        Variant(
            "rows", one_row_each, {"lanes": [64, 128, 256]}, "backend == 'hip' and width % lanes == 0", needs="flydsl"
        ),
        Variant("torch", lambda config, x, y, out: torch.add(x, y, out=out)),
    ],
    defaults=[Default("torch", {})],
    inputs=inputs,
    reference=lambda x, y, out: {"out": x + y},
    tolerance=lambda shape: Tolerance(0, 0),
)
