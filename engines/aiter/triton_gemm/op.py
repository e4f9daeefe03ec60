"""The op's entry point. It defines none where AITER is absent, or is one that it cannot use."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from kernelpick.engines.aiter.triton_gemm.source import NAME, installed
from kernelpick.engines.excerpt import op_if_usable

if TYPE_CHECKING:
    from kernelpick.kernels.authoring.op import Op


def _make(root: Path) -> Op:
    from kernelpick.engines.aiter.triton_gemm.definition import make_op

    return make_op(root)


OP = op_if_usable(NAME, installed(), _make)
