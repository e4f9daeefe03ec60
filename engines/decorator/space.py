"""A list of `triton.Config` as a search space: a parameter for each name, and a rule that admits only the list."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from kernelpick.core.errors import InputError
from kernelpick.core.spec.op import Param
from kernelpick.core.spec.rules import parse_rule
from kernelpick.core.values import Value, Values, spell
from kernelpick.engines.decorator.shapes import free_name, plain

Combination = tuple[Value, ...]
# The value of a parameter in a config that leaves it out.
UNSET = "unset"


class ConfigSpace:
    """Configs are known by their values, so adding, removing or reordering some leaves the others' results valid.

    Where the rule would be too long, the one parameter `config` spells each of them out.
    """

    def __init__(self, configs: Sequence[Any]) -> None:
        self._names = list(dict.fromkeys(name for config in configs for name in config.all_kwargs()))
        rows = list(dict.fromkeys(map(self._row, configs)))
        self._fields = [free_name(name) for name in self._names]
        axes = {name: list(dict.fromkeys(row[i] for row in rows)) for i, name in enumerate(self._fields)}
        self.rule = min(_as_tree(axes, rows), _as_list(axes, rows), key=len)
        try:
            parse_rule(self.rule)
            self._is_spelt = False
        except InputError:
            self.rule, self._is_spelt = "True", True
        self.configs = {self.values_of(config): config for config in reversed(configs)}
        if self._is_spelt:
            axes = {"config": list(dict.fromkeys(self.values_of(config)["config"] for config in configs))}
        self.params = {name: Param(values) for name, values in axes.items()}

    def _row(self, config: Any) -> Combination:
        given = config.all_kwargs()
        return tuple(plain(given.get(name, UNSET)) for name in self._names)

    def values_of(self, config: Any) -> Values:
        values = Values(zip(self._fields, self._row(config), strict=True))
        return Values(config=spell(values, ",")) if self._is_spelt else values


def _as_list(axes: Mapping[str, Sequence[Value]], rows: Sequence[Combination]) -> str:
    """Short for configs that were picked one by one."""
    varying = {i: name for i, (name, values) in enumerate(axes.items()) if len(values) > 1}
    listed = (",".join(repr(row[i]) for i in varying) for row in rows)
    return f"[{','.join(varying.values())}] in [{','.join(f'[{row}]' for row in listed)}]"


def _as_tree(axes: Mapping[str, Sequence[Value]], rows: Sequence[Combination]) -> str:
    """Short for a product, or one with a filter: the values of a parameter that allow the same rest share a clause."""
    if len(rows) == math.prod(map(len, axes.values())):
        return "True"
    (name, values), *others = axes.items()
    groups: dict[str, list[Value]] = {}
    for value in values:
        if tails := [row[1:] for row in rows if row[0] == value]:
            groups.setdefault(_as_tree(dict(others), tails), []).append(value)
    clauses = []
    for rule, members in groups.items():
        test = f"{name}=={members[0]!r}" if len(members) == 1 else f"{name} in [{','.join(map(repr, members))}]"
        clauses.append(rule if len(members) == len(values) else test if rule == "True" else f"{test} and {rule}")
    return clauses[0] if len(clauses) == 1 else f"({' or '.join(clauses)})"
