"""A declaration of what may be searched in a kernel, and of the sizes that its launches vary in."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from kernelpick.core.errors import InputError, show, unknown
from kernelpick.core.spec.rules import parse_rule

AXES = ("grid0", "grid1", "grid2")
PROGRAMS = " * ".join(AXES)
STOCK_PREFIX = "stock_"
_DIMENSION = re.compile(r"(.+)_([0-9])")


@dataclass(frozen=True)
class Tiles:
    """Which of a recorded kernel's constants may be searched. Put it at the top level of a `--module`.

    Rules may name the kernel's arguments, a tensor's sizes (`x_0` is `x.shape[0]`), the stock launch's `grid0` to
    `grid2`, and its value of a searched constant (`stock_BLOCK`).

    Attributes:
        kernel: Its full name, as `kernelpick record` prints it.
        source: The hash that is printed beside that, or several. With any other source, the declaration lapses.
        space: Each constant's values.
        grid: For each axis that depends on them, the rule for its size.
        derived: The rules of other constants that follow from them.
        limits: The rule for which values are legal. One that names only `space` and `keys` saves compiling.
        sizes: The rules of the sizes that vary. Winners cover ranges of `tokens`, and buckets of any other.
        keys: The arguments, or sizes of tensors, that make another family, besides the constants and dtypes.
        ignored: The constants that do not, such as a cache's capacity.
    """

    kernel: str
    source: str | Sequence[str]
    space: Mapping[str, Sequence[int]] = field(default_factory=dict)
    grid: Mapping[int, str] = field(default_factory=dict)
    derived: Mapping[str, str] = field(default_factory=dict)
    limits: str = "True"
    sizes: Mapping[str, str] = field(default_factory=dict)
    keys: Sequence[str] = ()
    ignored: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("space", "grid", "derived", "sizes"):
            if not isinstance(getattr(self, name), Mapping):
                raise InputError(f"the tiles of {self.kernel}: {name} must be a dict, got {show(getattr(self, name))}")
        for name, listed in {"keys": self.keys, "ignored": self.ignored, **self.space}.items():
            if not isinstance(listed, list | tuple | range):
                raise InputError(f"the tiles of {self.kernel}: {name} must be a list, got {show(listed)}")
        if strange := set(self.grid) - {0, 1, 2}:
            raise InputError(f"the tiles of {self.kernel}: a grid's axes are 0, 1 and 2, got {show(strange.pop())}")
        if self.sizes and "tokens" not in self.sizes:
            raise InputError(f"the tiles of {self.kernel}: sizes must have the rule for tokens")
        _ = self.names

    def is_for(self, source: str) -> bool:
        return source in ([self.source] if isinstance(self.source, str) else self.source)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """All that its rules name."""
        rules = [*self.grid.values(), *self.derived.values(), self.limits, *self.sizes.values()]
        return frozenset().union(*(parse_rule(rule).names for rule in rules))

    def origins(self, parameters: Sequence[str]) -> dict[str, tuple[str, int | None]]:
        """For each name whose value a launch gives: the argument, and the dimension if it is a tensor's size."""
        found: dict[str, tuple[str, int | None]] = {}
        for name in self.names.union(self.keys):
            if name in parameters:
                found[name] = name, None
            elif name.startswith(STOCK_PREFIX) and name.removeprefix(STOCK_PREFIX) in parameters:
                found[name] = name.removeprefix(STOCK_PREFIX), None
            elif (parts := _DIMENSION.fullmatch(name)) and parts[1] in parameters:
                found[name] = parts[1], int(parts[2])
        return found

    def check_against(self, parameters: Sequence[str], others: Sequence[str]) -> None:
        """`others` are the further names that its limits may use."""
        known = [*parameters, *AXES, *others]
        strange = {*self.space, *self.derived, *self.ignored}.difference(parameters)
        strange |= set(self.keys).difference(origins := self.origins(parameters))
        if strange := strange or set(self.names).difference(origins, known):
            raise InputError(f"the tiles of {self.kernel}: {unknown('name', min(strange), known)}")

    def to_dict(self) -> dict[str, Any]:
        """As an op's description holds it."""
        document = asdict(self) | {"grid": {str(axis): rule for axis, rule in self.grid.items()}}
        document |= {"space": {name: list(values) for name, values in self.space.items()}}
        return document | {"keys": list(self.keys), "ignored": list(self.ignored)}

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Tiles:
        return cls(**{**document, "grid": {int(axis): rule for axis, rule in document["grid"].items()}})
