"""Rows as points, placed so that configs that behave alike lie close together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelpick.tuner.space import Row

Array = NDArray[Any]

# Any two values differ by at least this: hardware has cliffs, so even neighbours can be unalike.
_DISTINCT = 0.25
_MAX_DISTINCT_VALUES = 32


class Features:
    """`groups` gives each column of a point the number of the length scale that it shares."""

    def __init__(self, axes: Mapping[str, Sequence[Any]]) -> None:
        self._codes = [{value: code for code, value in enumerate(values)} for values in axes.values()]
        self._blocks = [(axis, block) for axis, values in enumerate(axes.values()) for block in _blocks(values)]
        self.groups = np.array([g for g, (_, block) in enumerate(self._blocks) for _ in range(block.shape[1])], int)

    def of(self, rows: Sequence[Row]) -> Array:
        codes = [np.array([lookup[row[axis]] for row in rows], int) for axis, lookup in enumerate(self._codes)]
        columns = [block[codes[axis]] for axis, block in self._blocks]
        return np.hstack([np.zeros((len(rows), 0)), *columns]).astype(np.float32)


def _blocks(values: Sequence[Any]) -> list[Array]:
    """One axis as tables with a row for each value. `values` are in order, with None last."""
    present = [value for value in values if value is not None]
    if len(present) < 2:
        return []
    identity = np.eye(len(values), len(present)) / np.sqrt(2)
    if any(isinstance(value, str) for value in present):
        return [identity]
    # An absent parameter sits in the middle: its variant already sets such a row apart.
    place = np.append(np.linspace(0, 1, len(present)), [0.5] * (len(values) - len(present)))[:, None]
    blocks = [np.hstack([place, _DISTINCT * identity]) if 2 < len(present) <= _MAX_DISTINCT_VALUES else place]
    # Warps, cache lines and banks come in powers of two, so a size that is one is a kind of its own.
    aligned = [value is None or (value == int(value) and int(value) & (int(value) - 1) == 0) for value in values]
    if len(present) > 2 and 0 < sum(aligned) < len(values):
        blocks.append(np.array(aligned, float)[:, None])
    return blocks
