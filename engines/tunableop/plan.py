"""Planning the GEMMs in TunableOp's files, whether results or untuned."""

from __future__ import annotations

import functools
from pathlib import Path

from kernelpick.core.errors import InputError
from kernelpick.core.values import Value
from kernelpick.engines.aiter.keys import BF16, TORCH_DTYPES, call_of
from kernelpick.engines.planner.draft import Draft, ModelCall
from kernelpick.engines.planner.options import DTYPES, Options
from kernelpick.engines.planner.rows import RowCounts
from kernelpick.engines.tunableop.fields import NAME
from kernelpick.engines.tunableop.lines import call_in, is_validator, lines_of


def plan_tunableop(text: str, path: Path, options: Options, draft: Draft) -> RowCounts:
    tally = RowCounts(str(path), "TunableOp")
    for line, cells in lines_of(text, path):
        if not is_validator(cells):
            tally.take(line, functools.partial(_gemm, cells, options, draft), draft, options.max_tokens)
    return tally


def _gemm(cells: list[str], options: Options, draft: Draft) -> tuple[int, list[ModelCall]]:
    call = call_in(cells)
    if call.kind not in ("gemm", "gemmandbias"):
        raise InputError(f"there is no op for {cells[0].partition('_')[0]}")
    if call.layout != "tn":
        raise InputError(f"only linear layers are tuned, whose layout is TN, not {call.layout.upper()}")
    dtype, bias = DTYPES.get(call.dtype, call.dtype), call.kind != "gemm"
    shape: dict[str, Value] = {"n": call.n, "k": call.k, "dtype": dtype, "bias": bias}
    weight, x, out = call.padding
    if options.engine == "tunableop":
        if out:
            raise InputError("its output has padded rows, and a linear layer's has none")
        return call.tokens, [ModelCall("GEMM", NAME, shape | {"weight_padding": weight, "x_padding": x})]
    if any(call.padding):
        draft.assume("lines with padded leading dimensions are tuned as contiguous. --engine tunableop keeps strides")
    if options.engine == "aiter":
        kinds = dict.fromkeys(("dtype", "outdtype"), TORCH_DTYPES.get(dtype, dtype))
        if dtype not in TORCH_DTYPES:
            raise InputError(f"AITER's bf16 table takes bf16 or fp16, not {dtype}")
        return call.tokens, [call_of(BF16, {"N": call.n, "K": call.k, "bias": bias, **kinds}, options.target, draft)]
    return call.tokens, [ModelCall("GEMM", "gemm", shape)]
