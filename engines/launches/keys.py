"""The few arguments of a launch that its decision depends on, which may be among many dozens."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelpick.engines.decorator.definition import Args, Kwargs
from kernelpick.engines.launches.arguments import trait
from kernelpick.engines.launches.declared import Declared

Key = Callable[[Args, Kwargs], Args]


def _taking(places: list[Any]) -> Callable[[Any], Any]:
    """Always a tuple. The first is taken twice where `itemgetter` would give it bare."""
    return operator.itemgetter(*(places * 2 if len(places) == 1 else places)) if places else lambda _: ()


def key_for(declared: Declared, args: Args, kwargs: Kwargs) -> Key:
    """For calls with as many arguments by place and by name. With other names it raises `KeyError`."""
    kernel = declared.kernel
    places: dict[str, int | str] = dict(zip(kernel.parameters, range(len(args)), strict=False))
    places |= {name: name for name in kwargs}
    given, origins = kernel.named(args, kwargs), declared.origins.values()
    read = {name for name, dimension in origins if dimension is None}
    fixed = [name for name in places if declared.counts(name) or name in read or given[name] is None]
    # An integer that every call must give is passed over. It can be neither a tensor nor left out.
    rest = [n for n in places if n not in fixed and (n in kernel.defaults or not isinstance(given[n], int))]
    plain = [name for name in rest if isinstance(given[name], torch.Tensor | float | int)]
    others = [name for name in rest if name not in plain]
    sized = [(places[name], dimension) for name, dimension in origins if dimension is not None]

    def taking(names: Sequence[str]) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        by_place = [at for name in names if isinstance(at := places[name], int)]
        return _taking(by_place), _taking([name for name in names if places[name] == name])

    (fixed_at, fixed_as), (plain_at, plain_as), (others_at, others_as) = map(taking, (fixed, plain, others))

    def key(args: Args, kwargs: Kwargs) -> Args:
        traits = [fixed_at(args), fixed_as(kwargs)]
        for value in plain_at(args) + plain_as(kwargs):
            traits.append(getattr(value, "dtype", None))  # noqa: PERF401, RUF100 - a comprehension costs a call.
        for place, dimension in sized:
            traits.append((kwargs[place] if isinstance(place, str) else args[place]).shape[dimension])
        if others:
            traits += map(trait, others_at(args) + others_as(kwargs))
        return tuple(traits)

    return key
