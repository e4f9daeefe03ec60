"""A kernel under its declaration: a launch's shape, and what a candidate changes. Replays and overrides share it."""

from __future__ import annotations

import dataclasses
from typing import Any

from kernelpick.core.errors import InputError, KernelpickError, UnsuitedError
from kernelpick.core.spec.checks import AGAINST_STOCK, RETILED, STOCK
from kernelpick.core.spec.fields import MAX_SIZE, Field
from kernelpick.core.spec.op import CONTRACT_MARK, Default, OpSpec, Param, VariantSpec
from kernelpick.core.spec.rules import parse_rule
from kernelpick.core.values import Candidate, Values, content_hash
from kernelpick.engines.decorator.definition import Grid, Kwargs, check_grid
from kernelpick.engines.decorator.shapes import TOKEN_NAMES, free_name
from kernelpick.engines.launches.arguments import encode, trait
from kernelpick.engines.launches.kernel import OPTIONS, TritonKernel
from kernelpick.engines.launches.tiles import AXES, PROGRAMS, Tiles

# The hash of what a launch is compiled with: its constants, options and dtypes.
SIGNATURE = "signature"
_BUCKETS = [4**power for power in range(9)]
_WIDTHS = ("N", "K", "D", "H", "V", "dim", "head_dim", "hidden_size", "n_cols", "vocab_size")
_SPACE = {"num_warps": [4, 1, 2, 8, 16], "num_stages": [2, 1, 3, 4]}
_AMD_SPACE = {
    "waves_per_eu": Param([0, 1, 2, 4], when="backend == 'hip'"),
    "matrix_instr_nonkdim": Param([0, 16, 32], when="backend == 'hip' and wave_size == 64"),
    "kpack": Param([1, 2], when="arch in ('gfx90a', 'gfx942')"),
}
_FITS = "(backend == 'cpu' or num_warps * wave_size <= 1024)"


def _is_size(value: Any) -> bool:
    return isinstance(value, int) and 0 <= value <= MAX_SIZE


def completed(kernel: TritonKernel, tiles: Tiles | None, named: Kwargs) -> Tiles:
    """With what the declaration leaves out taken from the usual names, as the arguments of one launch bear out."""
    tiles = dataclasses.replace(tiles or Tiles(kernel.dotted, ""), source=kernel.source)
    tiles.check_against(kernel.parameters, OPTIONS)
    if tiles.space and kernel.tuner:
        raise InputError(f"the tiles of {kernel.dotted}: it is autotuned, so its configs are its space; declare none")
    numbers = [name for name, value in named.items() if _is_size(value) and not isinstance(value, bool)]
    sizes = tiles.sizes or {"tokens": next((name for name in TOKEN_NAMES if name in numbers), PROGRAMS)}
    usual = [*(kernel.tuner.keys if kernel.tuner else ()), *(name for name in _WIDTHS if name in numbers)]
    keys = tiles.keys or [name for name in dict.fromkeys(usual) if name in named and name not in sizes.values()]
    return dataclasses.replace(tiles, sizes=sizes, keys=[name for name in keys if name not in tiles.space])


class Declared:
    def __init__(self, kernel: TritonKernel, tiles: Tiles) -> None:
        self.kernel, self.tiles = kernel, tiles
        self.origins = tiles.origins(kernel.parameters)
        self.source = kernel.code + CONTRACT_MARK + content_hash(tiles.to_dict())[:8]

    def spec(self, recording: str) -> OpSpec:
        kernel, tiles = self.kernel, self.tiles
        buckets = {name: _BUCKETS for name in tiles.sizes if name != "tokens"}
        names = [*map(free_name, tiles.keys), *buckets, SIGNATURE]
        options = {name: Param(list(dict.fromkeys([*own, *kernel.own_values(name)]))) for name, own in _SPACE.items()}
        options |= _AMD_SPACE
        spaces = {STOCK: ({}, "True"), AGAINST_STOCK: (options | kernel.own_tiles.params, kernel.own_tiles.rule)}
        if tiles.space:
            space, limits = (
                options | {name: Param(list(v)) for name, v in tiles.space.items()},
                parse_rule(tiles.limits),
            )
            for name in limits.names.difference(names, space):
                limits, _ = limits.partition(name)  # The rest waits for a launch.
            spaces[RETILED] = space, limits.text
        variants = {
            name: VariantSpec(name, self.source, params, rule, _FITS if params else "True", compiles=True)
            for name, (params, rule) in spaces.items()
        }
        launch = {"module": kernel.module, "attribute": kernel.attribute, "tiles": tiles.to_dict()}
        return OpSpec(
            kernel.op, f"The Triton kernel {kernel.dotted}, checked against its stock launch.",
            [Field(name, minimum=0) for name in names], variants, [Default(STOCK, {})],
            incumbent=STOCK, buckets=buckets, launch=launch | {"recording": recording},
        )  # fmt: skip

    def scope(self, named: Kwargs, grid: Grid) -> Kwargs:
        """What the declaration's rules may name, of the stock launch."""
        scope: Kwargs = dict(zip(AXES, grid, strict=True))
        for name, (argument, dimension) in self.origins.items():
            value: Any = named.get(argument)
            sizes = getattr(value, "shape", ())
            if dimension is None:
                scope[name] = value.value if type(value).__name__ == "constexpr" else value
            elif dimension < len(sizes):
                scope[name] = sizes[dimension]
        return scope

    def counts(self, name: str) -> bool:
        """Whether this argument's or option's value tells one family from another."""
        varies = name in self.tiles.ignored or name in self.tiles.sizes.values()
        return name in self.tiles.keys or (self.kernel.is_constant(name) and not varies)

    def shape(self, named: Kwargs, grid: Grid) -> Values:
        scope = self.scope(named, grid)
        traits = {name: encode(value) if self.counts(name) else trait(value) for name, value in named.items()}
        signature = int(content_hash({name: own for name, own in traits.items() if own is not None})[:10], 16)
        keys = {free_name(name): int(scope[name]) if _is_size(scope.get(name)) else 0 for name in self.tiles.keys}
        sizes = {name: _worked_out(rule, scope) for name, rule in self.tiles.sizes.items()}
        return Values(keys | sizes | {SIGNATURE: signature})

    def constants(self, candidate: Candidate, named: Kwargs, grid: Grid) -> Kwargs:
        """The constants and options that a candidate sets."""
        changes, scope = dict(candidate.config), self.scope(named, grid)
        for name, rule in self.tiles.derived.items() if candidate.variant == RETILED else ():
            changes[name] = _worked_out(rule, scope | changes)
        return changes

    def changes(self, candidate: Candidate, named: Kwargs, grid: Grid) -> tuple[Kwargs, Grid]:
        """Those, and its grid. Raises if it breaks a rule or a limit."""
        changes = self.constants(candidate, named, grid)
        if candidate.variant == RETILED:
            scope = self.scope(named, grid) | changes
            if objection := parse_rule(self.tiles.limits).objection(scope):
                raise UnsuitedError(f"its declaration {objection}")
            sizes = (_worked_out(self.tiles.grid.get(axis, name), scope) for axis, name in enumerate(AXES))
            grid = check_grid(tuple(sizes))
        return changes, grid


def _worked_out(rule: str, scope: Kwargs) -> int:
    try:
        return parse_rule(rule).value(scope)
    except (KeyError, ArithmeticError, TypeError) as error:
        raise KernelpickError(f"the rule `{rule}` has no value for this launch: {error!r}") from None
