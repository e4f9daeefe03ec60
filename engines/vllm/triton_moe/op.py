"""The entry point of `vllm.triton_moe`. It defines no op where vLLM is absent, or is one that it cannot use."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from kernelpick.engines.excerpt import op_if_usable
from kernelpick.engines.vllm.triton_moe.fields import NAME
from kernelpick.engines.vllm.triton_moe.installation import installed

if TYPE_CHECKING:
    from kernelpick.kernels.authoring.op import Op


def _make(root: Path) -> Op:
    from kernelpick.engines.vllm.triton_moe.definition import make_op

    return make_op(root)


OP = op_if_usable(NAME, installed(), _make)
