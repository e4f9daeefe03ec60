"""The server's log on stderr. A reader that is slow, or absent, costs lines and never a request."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from urllib.parse import quote

MAX_PENDING = 10_000
_WRITE_S = 0.1
_CLOSE_S = 1.0
_STDERR = 2


class Log(logging.Handler):
    def __init__(self, secrets: Iterable[str]) -> None:
        super().__init__()
        spellings = {spelling for text in secrets for spelling in (text, quote(text), quote(text, safe=""))}
        self._secrets = sorted(spellings, key=len, reverse=True)
        self._pending: deque[tuple[float, str]] = deque()

    def add(self, text: str) -> bool:
        """False if the line was dropped."""
        if len(self._pending) >= MAX_PENDING:
            return False
        self._pending.append((time.time(), text))
        return True

    def emit(self, record: logging.LogRecord) -> None:
        self.add(f"{record.levelname.lower()}: {self.format(record)}")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Takes every library's warnings too, since any of them could block on a full pipe."""
        stop = threading.Event()
        writer = threading.Thread(target=self._follow, args=(stop,), daemon=True)
        writer.start()
        logging.getLogger().addHandler(self)
        logging.getLogger("kernelpick").setLevel(logging.INFO)
        try:
            yield
        finally:
            logging.getLogger().removeHandler(self)
            stop.set()
            writer.join(_CLOSE_S)

    def _follow(self, stop: threading.Event) -> None:
        while not stop.wait(_WRITE_S):
            self._drain()
        self._drain()

    def _drain(self) -> None:
        # A pipe keeps a write of up to PIPE_BUF bytes whole, so that workers' lines do not mix.
        chunk = b""
        for _ in range(len(self._pending)):
            line = self._line(*self._pending.popleft())
            if len(chunk) + len(line) > select.PIPE_BUF:
                _write(chunk)
                chunk = b""
            chunk += line
        _write(chunk)

    def _line(self, moment: float, text: str) -> bytes:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        if not (text.isascii() and text.isprintable()):
            text = text.encode("unicode_escape").decode()
        return f"{_stamp(int(moment))} {text}\n".encode()


@functools.lru_cache(maxsize=1)
def _stamp(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))


def _write(chunk: bytes) -> None:
    # Not through `sys.stderr`: a thread that is stuck while holding its lock aborts the interpreter's exit.
    with contextlib.suppress(OSError):
        while chunk:
            chunk = chunk[os.write(_STDERR, chunk) :]
