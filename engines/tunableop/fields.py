"""The name and the shape of the op that runs TunableOp's search. It needs no torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernelpick.core.spec.fields import Field

NAME = "tunableop.linear"
# A padding is the elements between one row's end and the next one's start.
FIELDS = [
    Field("n"),
    Field("k"),
    Field("dtype", default="bf16", choices=["bf16", "fp16"]),
    Field("bias", default=False),
    Field("weight_padding", default=0, minimum=0),
    Field("x_padding", default=0, minimum=0),
]


def signature_of(shape: Mapping[str, Any]) -> str:
    n, k = shape["n"], shape["k"]
    return f"tn_{n}_{shape['tokens']}_{k}_ld_{k + shape['weight_padding']}_{k + shape['x_padding']}_{n}"
