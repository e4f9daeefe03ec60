"""The GEMMs in PyTorch TunableOp's files, whether results or untuned. Their solutions and times are not read."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from kernelpick.core.errors import InputError, show
from kernelpick.engines.formats.text import split_rows
from kernelpick.engines.planner.draft import Draft, ModelCall
from kernelpick.engines.planner.options import DTYPES, Options
from kernelpick.engines.planner.rows import BadRowError, RowCounts

_FIRST_ROW = re.compile(
    r'^[ \t",;|]{0,20}(?:validator|\w{0,40}tunableop_[\w:<>]{1,100})[ "\xa0]{0,200}([,;\t|])[ "\xa0]{0,200}\w',
    re.IGNORECASE | re.MULTILINE,
)
_OPERATOR = re.compile(r"(\w{1,40}?)tunableop_(.{1,100})_([nt]{2})")
_SIGNATURE = re.compile(r"tn_([1-9][0-9]{0,11})_([1-9][0-9]{0,11})_([1-9][0-9]{0,11})(?:_ld(?:_[0-9]+){3})?")


def is_tunableop(text: str) -> bool:
    return bool(_FIRST_ROW.search(text))


def plan_tunableop(text: str, path: Path, options: Options, draft: Draft) -> RowCounts:
    tally = RowCounts(str(path), "TunableOp")
    first = _FIRST_ROW.search(text)
    assert first
    title_lines = text.count("\n", 0, first.start())
    for line, row in split_rows(text, first[1], str(path)):
        cells = [cell for cell in row if cell]
        is_title = line <= title_lines and not any(_SIGNATURE.match(cell.lower()) for cell in cells)
        if not is_title and cells[0].lower() != "validator":
            tally.take(line, functools.partial(_gemm, cells), draft, options.max_tokens)
    return tally


def _gemm(cells: list[str]) -> tuple[int, list[ModelCall]]:
    if len(cells) < 2 or not (operator := _OPERATOR.fullmatch(cells[0].lower())):
        raise BadRowError(f"expected an operator such as GemmTunableOp_Half_TN and a signature, got {show(cells[0])}")
    kind, dtype, layout = operator.groups()
    if kind not in ("gemm", "gemmandbias"):
        raise InputError(f"there is no op for {cells[0].partition('_')[0]}")
    if layout != "tn":
        raise InputError(f"gemm is a linear layer, whose layout is TN, not {layout.upper()}")
    if not (signature := _SIGNATURE.fullmatch(cells[1].lower())):
        raise BadRowError(f"expected a signature such as tn_4096_8_1024, got {show(cells[1])}")
    # BLAS is column-major, so the output's width comes first.
    n, tokens, k = map(int, signature.groups())
    return tokens, [
        ModelCall("GEMM", "gemm", {"n": n, "k": k, "dtype": DTYPES.get(dtype, dtype), "bias": kind != "gemm"})
    ]
