"""Rows as points, placed so that configs that behave alike lie close together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelpick.tuner.search.space import SpaceRow

Array = NDArray[Any]

_MAX_STEPS = 16
_STAIRS_SHARE = 0.7
_ALIGNED_GAP = 0.7
# A number up to this is more often a count, of stages or splits, than a width, and an odd one often wins.
_SMALL, _SMALL_ODDNESS = 8, 0.4


class Features:
    def __init__(self, axes: Mapping[str, Sequence[Any]]) -> None:
        self._codes = [{value: code for code, value in enumerate(values)} for values in axes.values()]
        self._tables = [np.hstack([np.zeros((len(values), 0)), *_blocks(values)]) for values in axes.values()]
        self._oddness = [
            np.array([_oddness(value) if len(values) > 2 else 0.0 for value in values]) for values in axes.values()
        ]

    def of(self, rows: Sequence[SpaceRow]) -> tuple[Array, Array]:
        """A point for each row, and a weighted count of its sizes that are not powers of two."""
        codes = [np.array([lookup[row[axis]] for row in rows], int) for axis, lookup in enumerate(self._codes)]
        points = np.hstack([table.astype(np.float32)[code] for table, code in zip(self._tables, codes, strict=True)])
        return points, np.sum([table[code] for table, code in zip(self._oddness, codes, strict=True)], axis=0)


def _oddness(value: Any) -> float:
    return 0.0 if _is_aligned(value) else _SMALL_ODDNESS if value <= _SMALL else 1.0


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
        # Part is a slope and part a staircase: hardware has cliffs, so any step up may be where things change.
        steps = min(len(present) - 1, _MAX_STEPS)
        stairs = place > (np.arange(steps) + 0.5) / steps
        place = np.hstack([place * np.sqrt(1 - _STAIRS_SHARE), stairs * np.sqrt(_STAIRS_SHARE / steps)])
    # An absent parameter sits in the middle: its variant already sets such a row apart.
    blocks = [np.vstack([place, *[place.mean(0)] * (len(values) - len(present))])]
    # Warps, cache lines and banks come in powers of two, so a size that is one is a kind of its own.
    aligned = [_is_aligned(value) for value in values]
    if len(present) > 2 and 0 < sum(aligned) < len(values):
        blocks.append(_ALIGNED_GAP * np.array(aligned, float)[:, None])
    return blocks
