"""The entry point of `vllm.triton_moe`. It defines no op where vLLM is absent, or is one that it cannot use."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from kernelpick.engines.vllm.triton_moe.fields import NAME
from kernelpick.engines.vllm.triton_moe.installation import installed

if TYPE_CHECKING:
    from kernelpick.kernels.authoring.op import Op


def _load() -> Op | None:
    if (root := installed()) is None:
        return None
    try:
        from kernelpick.engines.vllm.triton_moe.definition import make_op

        op = make_op(root)
        _ = op.spec
    except Exception as error:  # noqa: BLE001 - vLLM's code, of a release that may be unknown.
        message = "%s is not available, since the vLLM in %s cannot be used: %r"
        logging.getLogger("kernelpick").warning(message, NAME, root, error)
        return None
    return op


OP = _load()
