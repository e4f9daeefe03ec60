"""A small kernel under `engines.autotune`, run by Triton's interpreter, and its op."""

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from kernelpick.core.values import Values
from kernelpick.engines import autotune, tunable

EXAMPLE = {"tokens": 20, "MODE": "plain", "dtypes": "fp32-fp32"}


def add(X, Out, M, MODE: tl.constexpr, BLOCK: tl.constexpr):
    """Out += X. A block of 64 is planted to leave out the last element."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < M - BLOCK // 64
    tl.atomic_add(Out + places, tl.load(X + places, mask=inside), mask=inside)


def configs(*blocks, **options):
    return [triton.Config({"BLOCK": block}, **options) for block in blocks]


def decorated(listed=(8, 16, 32), inner=lambda kernel: kernel, **options):
    listed = configs(*listed) if isinstance(listed, tuple) else listed
    return autotune(listed, ["M", "MODE"], **options)(inner(InterpretedFunction(add)))


def launch(kernel, x, out, mode="plain"):
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), MODE=mode)


def block_at(kernel, tokens, dtype=torch.float32, mode="plain"):
    x, out = torch.randn(tokens, dtype=dtype), torch.zeros(tokens, dtype=dtype)
    launch(kernel, x, out, mode)
    assert torch.equal(out, x)
    return kernel.best_config.kwargs["BLOCK"]


def op_of(kernel, call=None, **options):
    def usual(shape, new):
        launch(kernel, torch.randn(shape["tokens"]), torch.zeros(shape["tokens"]), shape["MODE"])

    return tunable(kernel, [EXAMPLE], **options)(call or usual)


def config_of(block):
    return Values(BLOCK=block, num_warps=4, num_ctas=1, num_stages=3)
