"""The resolver: a snapshot in memory, a bounded cache of its answers, and the updates that replace it."""

from __future__ import annotations

import contextlib
import logging
import operator
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

from kernelpick.core.endpoint import ServerError
from kernelpick.core.errors import InputError, show
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.hardware.toolchain import parse_toolchain
from kernelpick.core.lookup.choice import Choice
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.lookup.family_choice import FamilyChoice, lookup_family
from kernelpick.core.settings import Settings
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.spec.fields import MAX_SIZE
from kernelpick.core.spec.op import OpSpec, find_op
from kernelpick.core.usage.counts import is_hit
from kernelpick.core.usage.remedies import for_stale
from kernelpick.core.values import Values
from kernelpick.resolver.background import Background
from kernelpick.resolver.sources import Source, check_seconds
from kernelpick.resolver.tally import MAX_STEP_SIZES, Counter, Question, Tally

MAX_CACHED = 2**15
_LAST_REPORT_S = 1.0
_log = logging.getLogger("kernelpick")


class Resolver:
    """Answers which kernel to use for a shape on a target. A lookup does no I/O, timing or device work.

    >>> choice = Resolver().resolve("router_projection", target="gfx950", tokens=1, hidden=7168, experts=896)
    >>> choice.variant, choice.config["experts_per_wave"]
    ('wave_rows', 1)

    Args:
        source: A server's URL or a snapshot file. By default `KERNELPICK_SOURCE`, else the shipped winners.
        timeout_s: How long to wait for a server. At the start it then warns, and uses the server's last good
            snapshot, else the shipped winners.
        poll_s: About how often a thread asks a server for updates, and reports usage. With None there is no thread.
        pin: The only snapshot to use, or its digest, by default `KERNELPICK_PIN`. Raises `PinError` without it.
        hold_updates: Stages each update until `adopt` is called. The resolver behind `kernels.*` always does.
        strict: Refuses stale winners, so that a current one or the default answers.
        report: Whether to send a server counts of hits and misses.
        channel: The server's channel to follow, by default `KERNELPICK_CHANNEL`, else `stable`. Raises `InputError`
            if the server says that it has no such channel.
        cache_dir, token, report_token: By default `KERNELPICK_CACHE`, `KERNELPICK_TOKEN`, `KERNELPICK_REPORT_TOKEN`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | None = None,
        *,
        timeout_s: float = 5.0,
        poll_s: float | None = 5.0,
        pin: str | Snapshot | None = None,
        hold_updates: bool = False,
        strict: bool = False,
        report: bool = True,
        cache_dir: str | os.PathLike[str] | None = None,
        token: str | None = None,
        report_token: str | None = None,
        channel: str | None = None,
    ) -> None:
        if poll_s is not None:
            check_seconds("poll_s", poll_s)
        held, pin = (pin, pin.digest) if isinstance(pin, Snapshot) else (None, pin)
        given: dict[str, Any] = {"cache": cache_dir, "pin": pin, "token": token, "report_token": report_token}
        given["channel"] = channel
        settings = replace(Settings.from_environment(), **{k: v for k, v in given.items() if v is not None})
        self._source = Source(None if held and not report else source or settings.source, timeout_s, settings)
        self._pin, self._holds, self._strict = settings.pin, hold_updates, strict
        self._tally = Tally() if report and self._source.server else None
        self._own_ops: dict[str, OpSpec] = {}
        self._staged: Snapshot | None = None
        self._reported: set[str] = set()
        self._swapping, self._reporting = threading.RLock(), threading.Lock()
        self._on_adopt: Callable[[], None] = lambda: None
        self._use(held or (self._source.first() if self._pin is None else self._source.named(self._pin)))
        self._background = Background(poll_s, self._tick, self._forked, self._last) if self._source.server else None

    # Lookups

    @property
    def digest(self) -> str:
        """The name of the snapshot that answers."""
        return self._answering.digest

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
            asked, choice, counter = self._cache[key]
            if asked == family and tokens.__class__ is int:
                counter.n += 1
                return choice
        except (KeyError, TypeError):
            pass
        return self._resolve_afresh(key, family)

    def _resolve_afresh(self, key: tuple[Any, ...], family: dict[str, Any]) -> Choice:
        # The cache is taken before the snapshot, so that an old answer never enters a new cache.
        cache, (op, target, toolchain, tokens) = self._cache, key[:4]
        question = self._question(op, target, tokens, toolchain, family)
        # A tensor is a valid size and a dict a valid toolchain, but either can change while it is held.
        if not all(part is None or isinstance(part, str | int | Integral | Values) for part in key):
            key, family = (question,), {}
        if (held := cache.get(key)) is None or held[0] != family:
            # A key that is spelt with other names replaces its entry, so the cache's own size is no bound.
            if self._entered >= MAX_CACHED:
                self._start_afresh()
                cache = self._cache
            self._entered += 1
            choice = self._lookup(self._snapshot, question)
            held = cache[key] = family, choice, self._counter("lookups", question, is_hit(choice))
        held[2].n += 1
        return held[1]

    def resolve_family(self, op: str, *, target: str, toolchain: str | None = None, **family: Any) -> FamilyChoice:
        """The best values for the fields that are fixed once for a family, such as the weights' `layout`.

        Any other field that is left out matches whatever was tuned.
        """
        snapshot = self._snapshot
        spec = self._spec(snapshot, op)
        return lookup_family(snapshot, spec, parse_target(target), family, parse_toolchain(toolchain or ""))

    def explain(
        self, op: str, *, target: str, tokens: Any = None, toolchain: str | None = None, **family: Any
    ) -> list[str]:
        """Why each other winner and variant did not answer the same lookup."""
        notes: list[str] = []
        self._lookup(self._snapshot, self._question(op, target, tokens, toolchain, family), notes)
        return notes

    def _spec(self, snapshot: Snapshot, op: str) -> OpSpec:
        return find_op({**snapshot.ops, **self._own_ops}, op)

    def _question(self, op: str, target: str, tokens: Any, toolchain: str | None, family: dict[str, Any]) -> Question:
        spec, place = self._spec(self._snapshot, op), parse_target(target).name
        shape = spec.shape(family if tokens is None else {"tokens": tokens, **family})
        return Question(op, place, parse_toolchain(toolchain or ""), shape)

    def _lookup(self, snapshot: Snapshot, asked: Question, notes: list[str] | None = None) -> Choice:
        spec = self._spec(snapshot, asked.op)
        return lookup(snapshot, spec, parse_target(asked.target), asked.shape, asked.toolchain, notes, self._strict)

    def _counter(self, owner: str, question: Question, hit: bool) -> Counter:
        counter = Counter(question, hit)
        if self._tally:
            self._tally.add(owner, counter)
        return counter

    def _start_afresh(self) -> None:
        self._entered = 0
        self._step_hits: dict[Question, bool] = {}
        self._retire("lookups")
        self._cache: dict[tuple[Any, ...], tuple[dict[str, Any], Choice, Counter]] = {}

    def _retire(self, owner: str) -> None:
        if self._tally:
            self._tally.retire(owner)

    def _describe(self, spec: OpSpec) -> None:
        self._own_ops = {**self._own_ops, spec.name: spec}
        self._cache, self._step_hits = {}, {}
        self._report_orphans(spec)

    def _report_orphans(self, spec: OpSpec) -> None:
        if spec.name not in self._reported and (orphans := self._snapshot.orphans(spec)):
            self._reported.add(spec.name)
            message = "kernelpick: skipping %d of %s's winners, as in: %s. %s: `%s`"
            _log.warning(message, len(orphans), spec.name, orphans[0], *for_stale(spec))

    # Updates

    @property
    def staged(self) -> str | None:
        """The digest of an update that is waiting for `adopt`."""
        staged = self._staged
        return staged.digest if staged else None

    def refresh(self) -> None:
        """Asks the source for an update now, as polling does. Raises `KernelpickError` if it has no good answer."""
        if self._pin is None:
            self._source.follow(self.staged or self.digest, self._receive)

    def adopt(self, digest: str | None = None) -> bool:
        """Switches to the staged update, or to the snapshot of this digest. True if the snapshot changed.

        With a digest, ranks that are told the same one agree, whatever each has staged. Raises `PinError` without it.
        """
        return self._switch(self._find(digest))

    def _find(self, digest: str | None) -> Snapshot:
        if self._pin is not None and digest not in (None, self._pin):
            raise InputError(f"this resolver is pinned to {self._pin[:12]}, and cannot adopt {show(digest)}")
        held = (
            snapshot for snapshot in (self._staged, self._snapshot) if snapshot and digest in (None, snapshot.digest)
        )
        return next(held, None) or self._source.named(digest)

    def _receive(self, snapshot: Snapshot) -> None:
        with self._swapping:
            self._staged = None if snapshot.digest == self.digest else snapshot
            if not self._holds:
                self._switch(snapshot)

    def _switch(self, snapshot: Snapshot) -> bool:
        with self._swapping:
            if snapshot.digest == self.digest:
                return False
            if snapshot.digest == self.staged:
                self._staged = None
            self._use(snapshot)
            self._on_adopt()
            return True

    def _use(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._start_afresh()
        self._answering = snapshot  # Last, so that whoever sees the new digest gets no old answer.
        for spec in {**snapshot.ops, **self._own_ops}.values():
            self._report_orphans(spec)

    # Usage

    def report_step(self, tokens: int) -> None:
        """Counts one lookup at this size for each family looked up so far. For a graph's replay, which makes none."""
        try:
            size = operator.index(tokens)
        except TypeError:
            size = -1
        if not 0 <= size <= MAX_SIZE:
            raise InputError(f"tokens must be a whole number from 0 to {MAX_SIZE}, got {show(tokens)}")
        if self._tally and (size in (steps := self._tally.steps) or len(steps) < MAX_STEP_SIZES):
            steps[size] = steps.get(size, 0) + 1

    def flush(self) -> None:
        """Sends the counts now, as polling does. Raises `KernelpickError` if the server does not take them."""
        if self._tally:
            with self._reporting:
                self._tally.report(self._is_hit, self._source.report)

    def _is_hit(self, question: Question) -> bool:
        known = self._step_hits
        if (hit := known.get(question)) is None:
            try:
                hit = is_hit(self._lookup(self._snapshot, question))
            except InputError:
                hit = False
            if len(known) < MAX_CACHED:
                known[question] = hit
        return hit

    # The background

    def _tick(self) -> None:
        problems: dict[str, str] = {}
        for kind, step in (("server", self.refresh), ("usage", self.flush)):
            try:
                step()
                self._source.trouble(kind, None)
            except ServerError as error:
                problems[kind] = f"{error}; still using snapshot {self.digest[:12]}"
        # A server that is down is one piece of news, not two.
        for kind in list(problems)[:1]:
            self._source.trouble(kind, problems[kind])

    def _forked(self) -> None:
        self._swapping, self._reporting = threading.RLock(), threading.Lock()
        if self._tally:
            self._tally.forget()

    def _last(self) -> None:
        # The polling thread dies with the process, and would take the counts that it is sending with it.
        if (server := self._source.server) and self._reporting.acquire(timeout=_LAST_REPORT_S):
            server.timeout_s = min(server.timeout_s, _LAST_REPORT_S)
            self._reporting.release()
            with contextlib.suppress(ServerError):
                self.flush()

    def close(self) -> None:
        """Stops polling, and sends the last counts if it can. Lookups go on working."""
        if self._background:
            self._background.stop()
            with contextlib.suppress(ServerError):
                self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
