"""AITER's FlyDSL gated delta net: as AITER would configure it, and with its three parameters searched."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelpick.kernels.authoring.launch import cdiv
from kernelpick.kernels.authoring.op import Variant
from kernelpick.kernels.shared.aiter import ON_AMD, Config

_MODULE = "aiter.ops.flydsl.linear_attention_kernels"
_CHOOSER = "get_default_kwargs"
_BLOCK = 256


def _decode(
    config: Config, query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, a_log: Tensor,
    reads: Tensor, writes: Tensor, state: Tensor, out: Tensor, slots: int, l2norm: bool,
) -> None:  # fmt: skip
    from aiter.ops.flydsl.linear_attention_kernels import flydsl_gdr_decode

    # Imported here so that the variant does not count as Triton's, which would be compiled and screened without a GPU.
    from kernelpick.kernels.shared.aiter.device import guard

    # A family's winner also meets these, which AITER would misread. Dispatch answers the error with a default.
    if state.stride(3) != 1 or {a.dtype, b.dtype, dt_bias.dtype} != {query.dtype}:
        raise NotImplementedError("AITER needs a state with dense rows, and a, b and dt_bias in query's dtype")
    requests, heads = len(reads), len(a_log)
    safe_reads, safe_writes = (reads.new_empty(requests, dtype=torch.int32) for _ in range(2))
    live = reads.new_empty((requests, 1, 1, 1), dtype=torch.bool)
    safe_a_log, safe_dt_bias = torch.empty_like(a_log, dtype=torch.float32), torch.empty_like(dt_bias)
    guard(
        (cdiv(max(requests, heads), _BLOCK), 1, 1),
        reads, writes, safe_reads, safe_writes, live, a_log, dt_bias, safe_a_log, safe_dt_bias,
        requests, slots, heads, _BLOCK,
    )  # fmt: skip
    # Later releases write zeros to a skipped request's rows, which must stay as they were.
    result = torch.empty_like(out) if getattr(flydsl_gdr_decode, "zeroes_invalid_output", False) else out
    decode = _configured(flydsl_gdr_decode, *config.items()) if config else flydsl_gdr_decode
    decode(
        query, key, value, a, b, safe_dt_bias, safe_a_log, safe_reads, state, result,
        use_qk_l2norm=l2norm, need_shuffle_state=False, read_indices=safe_reads, write_indices=safe_writes,
    )  # fmt: skip
    if result is not out:
        with torch.no_grad():
            torch.where(live, result, out, out=out)


@functools.cache
def _configured(decode: Any, *config: tuple[str, int]) -> Callable[..., None]:
    """A copy of AITER's function that finds our parameters where it looks up its own.

    It has no argument for them, and the builder below it takes other arguments in each release. AITER's module is
    left alone, since the engine may call it too.
    """
    if _CHOOSER not in decode.__code__.co_names:
        raise ImportError(f"this release of AITER does not take its tiling from {_CHOOSER}")
    tiling = {name.upper(): value for name, value in config}
    names = decode.__globals__ | {_CHOOSER: lambda *_, **__: dict(tiling)}
    copy = types.FunctionType(decode.__code__, names, decode.__name__, decode.__defaults__, decode.__closure__)
    copy.__kwdefaults__ = decode.__kwdefaults__
    return copy


def _fits(blocks: int | str, warps: int | str, lanes: int | str) -> str:
    """A lane loads 16 bytes of the state along K, and the rest of a wave's 64 lanes go along V."""
    return (
        f"key_dim % (4 * {lanes}) == 0 and (state_dtype == 'fp32' or key_dim % (8 * {lanes}) == 0)"
        f" and value_dim % ({blocks} * {warps} * (64 // {lanes})) == 0"
    )


# For the other order, AITER transposes the whole pool twice in a call: a time that a small pool would not predict.
_SUPPORTS = f"{ON_AMD} and wave_size == 64 and state_order == 'vk'"
VARIANTS = [
    Variant("aiter", _decode, supports=f"{_SUPPORTS} and {_fits(1, 4, 8)}", needs=_MODULE),
    Variant(
        "aiter_searched",
        _decode,
        space={"num_blocks_per_v_dim": [1, 2, 4, 8], "num_warps": [4, 1, 2], "warp_threads_k": [8, 4, 16, 32]},
        supports=f"{_SUPPORTS} and {_fits('num_blocks_per_v_dim', 'num_warps', 'warp_threads_k')}",
        needs=_MODULE,
    ),
]
