"""Counts of hits and misses, on their way from requests to the database."""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernelpick.core.hardware.target import Target
from kernelpick.core.snapshot.channels import STABLE
from kernelpick.core.usage.counts import MAX_COUNT, MAX_REPORTED, Usage
from kernelpick.core.values import Value, Values

FLUSH_S = 1.0
MAX_BUFFERED = 20_000
_log = logging.getLogger("kernelpick")


class Key(NamedTuple):
    """What a count belongs to. Every lookup hashes one, and tuples hash several times faster than `Values`."""

    op: str
    target: str
    toolchain: tuple[tuple[str, Value], ...]
    shape: tuple[tuple[str, Value], ...]
    channel: str = STABLE

    @classmethod
    def of(cls, op: str, target: Target, toolchain: Values, shape: Values, channel: str) -> Key:
        return cls(op, target.name, tuple(sorted(toolchain.items())), tuple(sorted(shape.items())), channel)

    def usage(self, hits: int, misses: int) -> Usage:
        counts = min(hits, MAX_COUNT), min(misses, MAX_COUNT)
        return Usage(self.op, self.target, Values(self.toolchain), Values(self.shape), *counts)


class UsageBuffer:
    """Holds at most `MAX_BUFFERED` keys. Adding never waits for the database.

    `write` stores a channel's counts, and says how many found no room. `dropped` hears of each loss, and where.
    """

    def __init__(self, write: Callable[[str, Sequence[Usage]], int], dropped: Callable[[str, int], None]) -> None:
        self._write, self._dropped = write, dropped
        self._counts: dict[Key, tuple[int, int]] = {}
        self._lock = threading.Lock()
        self._failing = False

    def __len__(self) -> int:
        return len(self._counts)

    def add(self, key: Key, hits: int, misses: int) -> bool:
        """False if the key is new and there is no room for it."""
        with self._lock:
            held = self._counts.get(key)
            if held or len(self._counts) < MAX_BUFFERED:
                self._counts[key] = (held[0] + hits, held[1] + misses) if held else (hits, misses)
                return True
        self._dropped("buffer", 1)
        return False

    def flush(self) -> None:
        """Counts leave the buffer only once they are written. For one thread at a time."""
        with self._lock:
            pending = defaultdict(list)
            for key, counts in self._counts.items():
                pending[key.channel].append((key, counts))
        # In parts, so that a tuner never waits long for the database's write lock.
        for part in (own[n : n + MAX_REPORTED] for own in pending.values() for n in range(0, len(own), MAX_REPORTED)):
            try:
                self._dropped("database", self._write(part[0][0].channel, [key.usage(*counts) for key, counts in part]))
            except Exception as error:  # noqa: BLE001 - The thread must outlast whatever a driver raises.
                if not self._failing:
                    _log.warning("usage counts are held in memory until they can be written: %s", error)
                self._failing = True
                return
            self._failing = False
            with self._lock:
                for key, (hits, misses) in part:
                    held = self._counts.pop(key)
                    if held != (hits, misses):
                        self._counts[key] = (held[0] - hits, held[1] - misses)

    def follow(self, stop: threading.Event) -> None:
        while not stop.wait(FLUSH_S):
            self.flush()
        self.flush()
