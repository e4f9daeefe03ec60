"""How often engines ask for a shape, and whether a winner answered."""

from __future__ import annotations

from dataclasses import dataclass

from kernelpick.core.lookup.choice import Choice
from kernelpick.core.values import Values

# In one report, and in the database.
MAX_REPORTED = 2000
MAX_STORED = 100_000
MAX_COUNT = 2**40
# The largest miss that is tuned unasked.
MAX_TOKENS = 65536


@dataclass(frozen=True, slots=True)
class Usage:
    """`target` is the asker's, by its canonical name. `shape` has `tokens` and every other field, defaults included."""

    op: str
    target: str
    toolchain: Values
    shape: Values
    hits: int
    misses: int


def is_hit(choice: Choice) -> bool:
    """A current winner of the target's own answered, at a tuned size or inside a range."""
    return choice.match in ("exact", "range") and not choice.stale
