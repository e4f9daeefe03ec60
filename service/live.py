"""The live snapshot, held in memory and kept up with the database."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from pathlib import Path

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.service.api.answers import Answers
from kernelpick.store import Store

POLL_S = 1.0
# A database that hangs raises nothing, and shows only by its silence.
SILENT_S = 10.0
_NOT_READY = "the server has not reached its database yet, and its log says why. Try again shortly"
_log = logging.getLogger("kernelpick")


class Live:
    """Lookups never wait for the database, and go on when it fails.

    Until the database first answers, `ready` is false and `answers` are the shipped ones. A database that can
    never serve, such as another program's, raises `InputError` at once, unless `patient`. Through the file `spare`,
    a worker that starts during an outage takes up the snapshot that the others serve.
    """

    def __init__(self, db: str | os.PathLike[str], spare: Path | None = None, *, patient: bool = False) -> None:
        self.answers = Answers(shipped())
        self.ready = False
        self._db, self._spare = db, spare
        self._store: Store | None = None
        self._failing = False
        self._heard_at: float | None = None
        try:
            self._load()
        except KernelpickError as error:
            if isinstance(error, InputError) and not patient:
                self.close()
                raise
            if spare:
                with contextlib.suppress(InputError):
                    self.answers, self.ready = Answers(Snapshot.from_file(spare)), True

    @property
    def database_up(self) -> bool:
        return self._heard_at is not None and time.monotonic() - self._heard_at < SILENT_S

    def store(self) -> Store:
        if self._store is None:
            raise KernelpickError(_NOT_READY)
        return self._store

    def published(self) -> Answers:
        """`answers`, for callers who would take the shipped winners for the database's."""
        if not self.ready:
            raise KernelpickError(_NOT_READY)
        return self.answers

    def follow(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._refresh()
            stop.wait(POLL_S)

    def close(self) -> None:
        if self._store:
            self._store.close()

    def _refresh(self) -> None:
        served = self.answers.snapshot.digest
        try:
            self._load()
        except Exception as error:  # noqa: BLE001 - The thread must outlast whatever a driver raises.
            if not self._failing:
                _log.warning("%s; %s", error, f"still serving snapshot {served[:12]}" if self.ready else "not ready")
            self._failing, self._heard_at = True, None
            return
        if self._failing or served != self.answers.snapshot.digest:
            _log.info("serving the database's snapshot %s", self.answers.snapshot.digest[:12])
        self._failing = False

    def _load(self) -> None:
        if self._store is None:
            self._store = Store(self._db, patience_s=0)
        if not self.ready or self._store.live_digest() != self.answers.snapshot.digest:
            answers = Answers(self._store.live_snapshot())
            self._keep_spare(answers)
            self.answers, self.ready = answers, True
        self._heard_at = time.monotonic()

    def _keep_spare(self, answers: Answers) -> None:
        if self._spare is None:
            return
        partial = self._spare.with_suffix(f".{os.getpid()}")
        try:
            partial.write_text(answers.document(None), encoding="utf-8")
            partial.replace(self._spare)
        except OSError as error:
            _log.warning("cannot write %s: %s. A new worker will need the database", partial, error.strerror)
            for path in (partial, self._spare):  # An outdated spare is worse than none.
                with contextlib.suppress(OSError):
                    path.unlink()
