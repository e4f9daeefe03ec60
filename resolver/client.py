"""The resolver: a snapshot in memory, and a bounded cache of its answers."""

from __future__ import annotations

import logging
import os
from numbers import Integral
from typing import Any

from kernelpick.core.choice import Choice
from kernelpick.core.family_choice import FamilyChoice, lookup_family
from kernelpick.core.lookup import lookup
from kernelpick.core.settings import Settings
from kernelpick.core.spec import OpSpec, find_op
from kernelpick.core.target import parse_target
from kernelpick.core.toolchain import parse_toolchain
from kernelpick.core.values import Values
from kernelpick.resolver import sources

MAX_CACHED = 2**15
_log = logging.getLogger("kernelpick")


class Resolver:
    """Answers which kernel to use for a shape on a target. A lookup does no I/O, timing or device work.

    >>> choice = Resolver().resolve("router_projection", target="gfx950", tokens=1, hidden=7168, experts=896)
    >>> choice.variant, choice.config["experts_per_wave"]
    ('wave_rows', 1)

    Args:
        source: A server's URL or a snapshot file. By default `KERNELPICK_SOURCE`, else the shipped winners.
        timeout_s: How long to wait for a server before warning and using the shipped winners.
    """

    def __init__(self, source: str | os.PathLike[str] | None = None, *, timeout_s: float = 5.0) -> None:
        self._snapshot = sources.load(source or Settings.from_environment().source, timeout_s)
        self._ops = dict(self._snapshot.ops)
        self._cache: dict[tuple[Any, ...], tuple[dict[str, Any], Choice]] = {}
        self._reported: set[str] = set()
        for spec in self._ops.values():
            self._report_orphans(spec)

    @property
    def digest(self) -> str:
        """The name of the snapshot that answers."""
        return self._snapshot.digest

    def resolve(
        self, op: str, *, target: str, tokens: Any = None, toolchain: str | None = None, **family: Any
    ) -> Choice:
        """The choice for a shape, given as `tokens` and the op's other fields.

        `toolchain`, as in `triton=3.6.0,torch=2.11.0`, is what `stale` is judged against; without it, only the
        variant's source is. Raises `UnknownOpError` or `InputError`, naming the valid values.
        """
        # Comparing the names afterwards costs less than hashing them into the key.
        key = (op, target, toolchain, tokens, *family.values())
        try:
            asked, choice = self._cache[key]
            if asked == family and tokens.__class__ is int:
                return choice
        except (KeyError, TypeError):
            pass
        choice = self._lookup(op, target, tokens, toolchain, family, None)
        # A tensor is a valid size and a dict a valid toolchain, but either can change while it is held.
        if all(part is None or isinstance(part, str | int | Integral | Values) for part in key):
            if len(self._cache) >= MAX_CACHED:
                self._cache = {}
            self._cache[key] = family, choice
        return choice

    def resolve_family(self, op: str, *, target: str, toolchain: str | None = None, **family: Any) -> FamilyChoice:
        """The best values for the fields that are fixed once for a family, such as the weights' `layout`.

        Any other field that is left out matches whatever was tuned.
        """
        spec = find_op(self._ops, op)
        return lookup_family(self._snapshot, spec, parse_target(target), family, parse_toolchain(toolchain or ""))

    def explain(
        self, op: str, *, target: str, tokens: Any = None, toolchain: str | None = None, **family: Any
    ) -> list[str]:
        """Why each other winner and variant did not answer the same lookup."""
        notes: list[str] = []
        self._lookup(op, target, tokens, toolchain, family, notes)
        return notes

    def _describe(self, spec: OpSpec) -> None:
        """Judges an op by this process's own code, which may be newer or older than the snapshot's description."""
        self._ops[spec.name] = spec
        self._cache = {}
        self._report_orphans(spec)

    def _report_orphans(self, spec: OpSpec) -> None:
        if spec.name not in self._reported and (orphans := self._snapshot.orphans(spec)):
            self._reported.add(spec.name)
            message = "kernelpick: skipping %d of %s's winners, as in: %s. Tune the op again"
            _log.warning(message, len(orphans), spec.name, orphans[0])

    def _lookup(
        self, op: str, target: str, tokens: Any, toolchain: str | None, family: dict[str, Any], notes: list[str] | None
    ) -> Choice:
        shape = family if tokens is None else {"tokens": tokens, **family}
        spec = find_op(self._ops, op)
        return lookup(self._snapshot, spec, parse_target(target), shape, parse_toolchain(toolchain or ""), notes)
