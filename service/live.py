"""The live snapshot, held in memory and kept up with the database."""

from __future__ import annotations

import functools
import logging
import threading

from kernelpick.core.errors import KernelpickError
from kernelpick.core.lookup import lookup
from kernelpick.core.snapshot import Snapshot
from kernelpick.core.spec import find_op
from kernelpick.core.target import parse_target
from kernelpick.core.toolchain import parse_toolchain
from kernelpick.core.usage import is_hit
from kernelpick.core.values import canonical_json
from kernelpick.service.usage import Key
from kernelpick.store import Store

POLL_S = 1.0
MAX_CACHED = 2**14
_log = logging.getLogger("kernelpick")

Pairs = tuple[tuple[str, str], ...]


class Answers:
    """One snapshot's answers as JSON. The caches go when the snapshot does."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.choice = functools.lru_cache(MAX_CACHED)(self._choice)
        self.document = functools.lru_cache(16)(snapshot.to_json)

    def _choice(self, op: str, target: str, toolchain: str, fields: Pairs) -> tuple[str, Key, bool]:
        spec = find_op(self.snapshot.ops, op)
        choice = lookup(self.snapshot, spec, parse_target(target), spec.from_text(fields), parse_toolchain(toolchain))
        key = Key.of(op, parse_target(target), parse_toolchain(toolchain), spec.shape(spec.from_text(fields)))
        return canonical_json(choice.to_dict()), key, is_hit(choice)


class Live:
    """Lookups never wait for the database, and go on when it fails. `problem` then says why."""

    def __init__(self, store: Store) -> None:
        self.answers = Answers(store.live_snapshot())
        self.problem: str | None = None
        self._store = store
        self._lock = threading.Lock()

    def refresh(self) -> None:
        with self._lock:
            try:
                if self._store.live_digest() != self.answers.snapshot.digest:
                    self.answers = Answers(self._store.live_snapshot())
                self.problem = None
            except KernelpickError as error:
                if self.problem is None:
                    _log.warning("%s; still serving snapshot %s", error, self.answers.snapshot.digest[:12])
                self.problem = str(error)

    def follow(self, stop: threading.Event) -> None:
        while not stop.wait(POLL_S):
            self.refresh()
