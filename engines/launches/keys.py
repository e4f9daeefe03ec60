"""The few arguments of a launch that its decision depends on, which may be among many dozens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch

from kernelpick.engines.decorator.definition import Args, Kwargs
from kernelpick.engines.launches.arguments import trait
from kernelpick.engines.launches.declared import Declared

# Takes a launch's grid and its arguments.
Key = Callable[[Any, Args, Kwargs], Args]


def key_for(declared: Declared, device: Callable[[], int], args: Args, kwargs: Kwargs) -> Key:
    """For calls with as many arguments by place and by name. With others it raises `KeyError` or `AttributeError`.

    It is one generated expression, as Triton's own binder is, since it runs at every launch. All that goes
    into it is numbers, and the quoted names of parameters and keywords.
    """
    kernel, origins = declared.kernel, declared.origins.values()
    reads = {name: f"args[{at}]" for at, name in enumerate(kernel.parameters[: len(args)])}
    placed = "".join(f"{name!r}: {read}, " for name, read in reads.items())
    named = f"{{{'**defaults, ' * bool(kernel.defaults)}{placed}**kwargs}}"
    evaluated = f"with_first_config(grid, {named})" if kernel.tuner else f"grid({named})"
    reads |= {name: f"kwargs[{name!r}]" for name in kwargs}
    given, in_rules = kernel.named(args, kwargs), {name for name, dimension in origins if dimension is None}
    parts = ["form", "device()", f"tuple({evaluated} if callable(grid) else grid)"]
    parts += [f"{reads[name]}.shape[{dimension:d}]" for name, dimension in origins if dimension is not None]
    for name, read in reads.items():
        if declared.counts(name) or name in in_rules or given[name] is None:
            parts.append(read)
        elif isinstance(given[name], torch.Tensor):
            parts.append(f"{read}.dtype")
        else:
            parts.append(f"type({read})" if isinstance(given[name], int | float) else f"trait({read})")
    scope = {"form": object(), "device": device, "trait": trait}
    scope |= {"defaults": kernel.defaults, "with_first_config": kernel.grid}
    return cast("Key", eval(f"lambda grid, args, kwargs: ({', '.join(parts)})", scope))
