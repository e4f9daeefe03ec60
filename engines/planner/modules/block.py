"""A model's modules, with those that are alike in several layers taken together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from kernelpick.engines.planner.names import OTHER_TOWER, OUTSIDE, place


class Matrix(NamedTuple):
    n: int
    k: int
    bias: bool


@dataclass
class Block:
    """A module at `path` in each of `layers`.

    Attributes:
        matrices: Its projections that nothing has taken yet.
        inner_taken: Its children that were taken with all that they hold.
    """

    path: str
    module: Any
    layers: list[int] = field(default_factory=list)
    matrices: dict[str, Matrix] = field(default_factory=dict)
    inner_taken: set[str] = field(default_factory=set)

    def find(self, *names: str) -> Matrix | None:
        return next((self.matrices[name] for name in names if name in self.matrices), None)

    def take(self, *names: str) -> None:
        for name in names:
            self.matrices.pop(name, None)

    def size(self, *names: str) -> int:
        """The first of the module's attributes that is a whole number, or 0."""
        return next((size for name in names if type(size := getattr(self.module, name, None)) is int), 0)


def matrix_of(module: Any) -> Matrix | None:
    if isinstance(module, nn.Linear):
        return Matrix(module.out_features, module.in_features, module.bias is not None)
    return Matrix(module.nf, module.nx, True) if type(module).__name__ == "Conv1D" else None


def own_weights(module: Any) -> dict[str, tuple[int, ...]]:
    """The shapes of the parameters that a module multiplies by, other than as a projection does."""
    if matrix_of(module) or isinstance(module, nn.Embedding | nn.Conv1d) or "Norm" in type(module).__name__:
        return {}
    return {
        name: tuple(parameter.shape)
        for name, parameter in module.named_parameters(recurse=False)
        if sum(size > 1 for size in parameter.shape) > 1 and "bias" not in name and name != "A_log"
    }


def blocks_of(model: Any) -> list[Block]:
    """Each comes before those inside it. A module that several layers share counts in each."""
    found: dict[Any, Block] = {}
    for path, module, likeness in _walk("", model):
        layer, inner = place(f"{path}._")
        inner = path if layer == OUTSIDE else inner.removesuffix("_").removesuffix(".")
        if (key := (inner, likeness)) not in found:
            matrices = {name: matrix for name, child in module.named_children() if (matrix := matrix_of(child))}
            found[key] = Block(inner, module, [], matrices)
        found[key].layers.append(layer)
    return sorted(found.values(), key=lambda block: (min(block.layers), len(block.path)))


def _walk(path: str, module: Any) -> Iterator[tuple[str, Any, int]]:
    """The last is the module itself. Each comes with a number that is equal for modules that compute alike."""
    facts: list[Any] = [type(module), matrix_of(module), *own_weights(module).items()]
    facts += [item for item in vars(module).items() if type(item[1]) in (bool, int, float) and "idx" not in item[0]]
    for name, child in module._modules.items():
        if child is not None and not OTHER_TOWER.search(name):
            inside = list(_walk(f"{path}.{name}", child))
            facts.append((name, inside[-1][2]))
            yield from inside
    yield path, module, hash(tuple(facts))
