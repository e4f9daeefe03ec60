"""Under `torch.compile`, an op's function becomes one opaque node that calls it again at run time.

So the choice follows each call's real size, and the compiled code holds no guard on the token count.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# Unlike `is_compiling`, it stays false for a thread that serves while another compiles.
is_traced: Callable[[], bool] = torch.compiler.is_dynamo_compiling
_library = torch.library.Library("kernelpick", "FRAGMENT")


def opaque(schema: str, run: Callable[..., Any], outputs: Callable[..., Any] = lambda *_: None) -> Any:
    """Registers `torch.ops.kernelpick.<name>`. `outputs` takes the same arguments, and makes empty results."""
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # The ops record no gradient.
    torch.library.register_fake(f"kernelpick::{name}", outputs, lib=_library)
    return getattr(torch.ops.kernelpick, name).default


def empty_routing(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A router's ids and weights."""
    size = (logits.shape[0], top_k)
    return logits.new_empty(size, dtype=torch.int32), logits.new_empty(size, dtype=torch.float32)
