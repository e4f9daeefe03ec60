"""vLLM traces a model once, at one size. A node keeps the choice of kernel out of the trace."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from kernelpick.kernels.runtime.tracing import is_traced, opaque

# Outside it, each look at one of vLLM's parameters runs its Python.
plain_parameters = torch._C.DisableTorchFunctionSubclass


def node(schema: str, run: Callable[..., Tensor], output: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A prefill may wait on the host, so a call outside the trace, as a shared expert's is, skips torch's dispatch."""
    traced = opaque(schema, run, output)

    def call(*arguments: object) -> Tensor:
        if is_traced():
            return traced(*arguments)  # type: ignore[no-any-return]
        with plain_parameters():
            return run(*arguments)

    return call
