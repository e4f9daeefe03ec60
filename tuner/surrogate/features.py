"""Rows as points, placed so that configs that behave alike lie close together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelpick.tuner.space import Row

Array = NDArray[Any]

_MAX_STEPS = 16


class Features:
    def __init__(self, axes: Mapping[str, Sequence[Any]]) -> None:
        self._codes = [{value: code for code, value in enumerate(values)} for values in axes.values()]
        self._blocks = [(axis, block) for axis, values in enumerate(axes.values()) for block in _blocks(values)]

    def unaligned(self, row: Row) -> int:
        """How many of the row's sizes are not powers of two."""
        return sum(len(codes) > 2 and not _is_aligned(value) for codes, value in zip(self._codes, row, strict=True))

    def of(self, rows: Sequence[Row]) -> Array:
        codes = [np.array([lookup[row[axis]] for row in rows], int) for axis, lookup in enumerate(self._codes)]
        columns = [block[codes[axis]] for axis, block in self._blocks]
        return np.hstack([np.zeros((len(rows), 0)), *columns]).astype(np.float32)


def _is_aligned(value: Any) -> bool:
    return value is None or isinstance(value, str) or (value == int(value) and int(value) & (int(value) - 1) == 0)


def _blocks(values: Sequence[Any]) -> list[Array]:
    """One axis as tables with a row for each value. `values` are in order, with None last."""
    present = [value for value in values if value is not None]
    if len(present) < 2:
        return []
    if any(isinstance(value, str) for value in present):
        return [np.eye(len(values), len(present)) / np.sqrt(2)]
    place = np.linspace(0, 1, len(present))[:, None]
    if len(present) > 2:
        # Half is a slope and half a staircase: hardware has cliffs, so any step up may be where things change.
        steps = min(len(present) - 1, _MAX_STEPS)
        place = np.hstack([place, (place > (np.arange(steps) + 0.5) / steps) / np.sqrt(steps)]) / np.sqrt(2)
    # An absent parameter sits in the middle: its variant already sets such a row apart.
    blocks = [np.vstack([place, *[place.mean(0)] * (len(values) - len(present))])]
    # Warps, cache lines and banks come in powers of two, so a size that is one is a kind of its own.
    aligned = [_is_aligned(value) for value in values]
    if len(present) > 2 and 0 < sum(aligned) < len(values):
        blocks.append(np.array(aligned, float)[:, None])
    return blocks
