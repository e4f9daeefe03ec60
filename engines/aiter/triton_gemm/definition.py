"""The op, made from one installation of AITER."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernelpick.core.hardware.target import Target
from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.op import Default, Param
from kernelpick.engines.aiter.triton_gemm.source import NAME, launcher, loader
from kernelpick.engines.vllm.triton_moe.launch import this_device
from kernelpick.engines.vllm.triton_moe.problem import fp8_on
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.launch import cdiv
from kernelpick.kernels.authoring.op import Op, Shape, Variant
from kernelpick.kernels.authoring.tolerance import Tolerance

_BLOCK = 128
_CODE_RMS = 48.0
_MINUS_ZERO = 0x80  # In gfx942's FP8 that is NaN.
# A config goes into AITER's file as it is, and from there to the kernel as keyword arguments.
_SPACE = {
    "BLOCK_SIZE_M": Param([16, 32, 64, 128, 256]),
    "BLOCK_SIZE_N": Param([64, 16, 32, 128, 256]),
    "BLOCK_SIZE_K": Param([_BLOCK]),
    "GROUP_SIZE_M": Param([1, 4, 16]),
    "NUM_KSPLIT": Param([1, 2, 3, 4, 7, 8, 14, 16]),
    "cache_modifier": Param(["", ".cg"]),
    "num_warps": Param([4, 1, 2, 8]),
    "num_stages": Param([2, 1, 3, 4, 6]),
    "waves_per_eu": Param([0, 2, 4], "backend == 'hip'"),
    "matrix_instr_nonkdim": Param([16, 32], "backend == 'hip'"),
    "kpack": Param([1, 2], "arch == 'gfx942'"),
}
_HAS_FP8 = "arch in ('gfx942', 'gfx950', 'gfx1201', 'sm_89', 'sm_90', 'sm_100', 'sm_120')"
_TILE, _TILES = "BLOCK_SIZE_M * BLOCK_SIZE_N", "(1 + (tokens - 1) // BLOCK_SIZE_M) * (1 + (N - 1) // BLOCK_SIZE_N)"
_SEARCH = " and ".join(
    [
        f"2 * wave_size * num_warps <= {_TILE} <= 128 * wave_size * num_warps",
        "(backend == 'hip' or (num_warps >= 4 and num_stages >= 3 and cache_modifier == ''))",
        f"(BLOCK_SIZE_M + BLOCK_SIZE_N) * {_BLOCK} * (num_stages - 1) <= lds_bytes",
        "(backend != 'hip' or (num_stages <= 3 and matrix_instr_nonkdim <= min(BLOCK_SIZE_M, BLOCK_SIZE_N)))",
        # Hopper's fast matrix instruction starts at 64 rows.
        "(BLOCK_SIZE_M == 16 or BLOCK_SIZE_M < 2 * tokens or (BLOCK_SIZE_M == 64 and backend == 'cuda'))",
        "(BLOCK_SIZE_M >= 64 or 4 * BLOCK_SIZE_M >= tokens)",
        f"({_TILE} >= 4096 or {_TILES} <= 8 * units)",
        "(GROUP_SIZE_M == 1 or (NUM_KSPLIT == 1 and tokens >= GROUP_SIZE_M * BLOCK_SIZE_M))",
        f"(NUM_KSPLIT == 1 or NUM_KSPLIT * {_TILES} <= 8 * units)",
    ]
)


def _operand(name: str, rows: int, k: int, scale_rows: int, std: float, new: Inputs) -> dict[str, Tensor]:
    """FP8 is held as bytes that are valid in both of its formats, since inputs are made without knowing the target."""
    codes = new.normal((rows, k), torch.float8_e4m3fn, _CODE_RMS).view(torch.uint8)
    scale = new.empty((scale_rows, k // _BLOCK), torch.float32)
    if new.generator is not None:
        codes.masked_fill_(codes == _MINUS_ZERO, 0)
        scale.uniform_(0.5 * std / _CODE_RMS, 1.5 * std / _CODE_RMS, generator=new.generator)
    return {name: codes, f"{name}_scale": scale}


def _inputs(shape: Shape, new: Inputs) -> dict[str, Any]:
    m, n, k = shape["tokens"], shape["N"], shape["K"]
    operands = _operand("x", m, k, m, 1.0, new) | _operand("w", n, k, cdiv(n, _BLOCK), k**-0.5, new)
    return operands | {"out": new.output((m, n), torch.bfloat16)}


def make_op(root: Path, find_target: Callable[[], Target] = lambda: this_device()[0]) -> Op:
    target = functools.cache(find_target)
    launch, chosen = launcher(root, target), loader(root, target)

    def tuned(config: Mapping[str, Any], x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, out: Tensor) -> None:
        fp8 = fp8_on(target().arch)
        launch(x.view(fp8), w.view(fp8), x_scale, w_scale, y=out, config=dict(config))

    def own(config: Mapping[str, Any], x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, out: Tensor) -> None:
        tuned(chosen(len(x), *w.shape), x, x_scale, w, w_scale, out)

    def reference(x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, **_: Any) -> dict[str, Tensor]:
        fp8, w_scale = fp8_on(target().arch), w_scale.repeat_interleave(_BLOCK, 0)[: len(w)]
        a, b = (t.view(fp8).float() * scale.repeat_interleave(_BLOCK, 1) for t, scale in ((x, x_scale), (w, w_scale)))
        return {"out": a @ b.T}

    return Op(
        name=NAME,
        summary="AITER's Triton GEMM for FP8 with a scale for each 128 x 128 weights. tokens is M.",
        fields=[Field("N"), Field("K")],
        requires=f"K % {_BLOCK} == 0",
        variants=[
            # The kernel reads past the end of K in a split that is not even.
            Variant("tuned", tuned, _SPACE, f"{_HAS_FP8} and K % ({_BLOCK} * NUM_KSPLIT) == 0", _SEARCH),
            Variant("aiter", own, supports=_HAS_FP8),
        ],
        defaults=[Default("aiter", {})],
        incumbent="aiter",
        has_ranges=False,
        inputs=_inputs,
        reference=reference,
        # One rounding to bf16. FP8 matrix units also keep fewer bits than fp32 while they add.
        tolerance=lambda shape: Tolerance(2**-5, 2**-7),
        cold=["w", "w_scale"],
        examples=[{"tokens": 1, "N": 256, "K": 512}, {"tokens": 37, "N": 200, "K": 384}],
    )
