"""Printing a figure beside its goal."""

from __future__ import annotations

import sys


class Goals:
    def __init__(self) -> None:
        self._missed = 0

    def at_least(self, what: str, figure: float, goal: float) -> None:
        self._report(what, figure, f"at least {goal:g}", figure >= goal)

    def at_most(self, what: str, figure: float, goal: float) -> None:
        self._report(what, figure, f"at most {goal:g}", figure <= goal)

    def _report(self, what: str, figure: float, goal: str, met: bool) -> None:
        self._missed += not met
        print(f"{'met   ' if met else 'MISSED'} {what}: {figure:.3f} ({goal})")

    def exit(self) -> None:
        sys.exit(1 if self._missed else 0)
