"""A layer that dispatches to a part and competes with an engine's kernel, as real ops for `--module`.

`LAYERED_LOG` gets a line for each import of the engine, and for each variant of the part that the layer runs.
"""

import functools
import os
import time
from pathlib import Path

import torch

from kernelpick.kernels import Default, Field, Op, Tolerance, Variant

IMPORT_S = 4.0
_in_layer = []


def _say(line):
    with Path(os.environ["LAYERED_LOG"]).open("a") as log:
        print(line, file=log)


def _taking(name, seconds):
    def run(config, x, out):
        if _in_layer:
            _say(name)
        time.sleep(seconds)
        torch.mul(x, 2, out=out)

    return Variant(name, run)


def _ours(config, x, out):
    _in_layer.append(True)
    try:
        PART.dispatch(x, out, tokens=len(x), width=x.shape[1])
    finally:
        _in_layer.clear()


@functools.cache
def _import_engine():
    _say("import")
    time.sleep(IMPORT_S)


def _engine(config, x, out):
    _import_engine()
    time.sleep(0.01)
    torch.mul(x, 2, out=out)


def _inputs(shape, new):
    size = (shape["tokens"], shape["width"])
    return {"x": new.normal(size, torch.float32), "out": new.output(size, torch.float32)}


def _op(name, variants, **more):
    return Op(
        name, "Twice x.", [Field("width", default=8)], variants, [Default(variants[0].name, {})], _inputs,
        lambda x, out: {"out": 2 * x.double()}, lambda shape: Tolerance(1e-6, 1e-6), **more,
    )  # fmt: skip


PART = _op("part", [_taking("slow", 0.02), _taking("fast", 0.001)])
LAYER = _op(
    "layer", [Variant("engine", _engine, needs="json"), Variant("ours", _ours)], incumbent="engine", parts=["part"]
)
