"""The few arguments of a launch that its decision depends on, which may be among many dozens."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import torch

from kernelpick.engines.decorator.definition import Args, Kwargs
from kernelpick.engines.launches.arguments import trait
from kernelpick.engines.launches.declared import Declared

Key = Callable[[Args, Kwargs], Args]


def key_for(declared: Declared, args: Args, kwargs: Kwargs) -> Key:
    """For calls with as many arguments by place and by name. With others it raises `KeyError` or `AttributeError`.

    It is one generated expression, as Triton's own binder is, since a loop takes three times as long. All that goes
    into it is numbers, and the quoted names of this call's keywords.
    """
    kernel, origins = declared.kernel, declared.origins.values()
    reads = {name: f"args[{at}]" for at, name in enumerate(kernel.parameters[: len(args)])}
    reads |= {name: f"kwargs[{name!r}]" for name in kwargs}
    given, in_rules = kernel.named(args, kwargs), {name for name, dimension in origins if dimension is None}
    parts = [f"{reads[name]}.shape[{dimension:d}]" for name, dimension in origins if dimension is not None]
    for name, read in reads.items():
        if declared.counts(name) or name in in_rules or given[name] is None:
            parts.append(read)
        elif isinstance(given[name], torch.Tensor):
            parts.append(f"{read}.dtype")
        else:
            parts.append(f"type({read})" if isinstance(given[name], int | float) else f"trait({read})")
    return cast("Key", eval(f"lambda args, kwargs: ({''.join(f'{part}, ' for part in parts)})", {"trait": trait}))
