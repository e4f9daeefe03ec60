"""A server's database, for a tuner that has only its URL and a token."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import EllipsisType
from typing import IO, Any

import sqlalchemy as sa

from kernelpick.core.endpoint import Endpoint, Reply, ServerError, check_token
from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.core.settings import Settings
from kernelpick.core.snapshot.channels import STABLE, parse_channel
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.trial import Build, Trial
from kernelpick.core.snapshot.winners import Promotion, Subject
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.usage.counts import Usage
from kernelpick.core.values import Values, content_hash
from kernelpick.store import bundle, encoding, rows, standing, tables, transfer
from kernelpick.store.backends import Access
from kernelpick.store.documents import Deferred
from kernelpick.store.members import View
from kernelpick.store.queries import PATIENCE_S, Store, warn_of

_TIMEOUT_S = 120.0
_RETRY_S = 1.0
# Rows of one kind in one upload.
_PART = 2000
_FILE, _LOCK = "results.db", "lock"
_log = logging.getLogger("kernelpick")


class RemoteStore(Store):
    """Has what a tuner calls. Results go to an outbox on this machine, and from there to the server.

    They are sent at each heartbeat and each promotion. An outbox that could not be sent whole stays, and the next
    `RemoteStore` for that server and channel sends it. With `read_only`, nothing is sent.
    """

    def __init__(self, url: str, channel: str | None, *, read_only: bool = False, patience_s: float = PATIENCE_S):
        settings = Settings.from_environment()
        self._server, self._token = Endpoint(url, _TIMEOUT_S), settings.write_token or settings.token
        check_token(self._token, "KERNELPICK_WRITE_TOKEN")
        self._theirs, self._patience_s = parse_channel(channel), patience_s
        self._snapshots: dict[str, Snapshot] = {}
        self._traffic: Mapping[str, Any] = {"counts": [], "held_back": []}
        self._promotions: dict[Subject, Promotion | None] = {}
        self._sending, self._is_down = threading.RLock(), False
        shelf = (
            settings.cache_folder
            / "outbox"
            / hashlib.sha256(f"{self._server.name} {self._theirs}".encode()).hexdigest()[:16]
        )
        if not read_only:
            # Before any tuning, so that a wrong address, token or channel costs no GPU time.
            self._upload({"subjects": [], **{kind: [] for kind in bundle.KINDS}})
            self._send_leftovers(shelf)
        try:
            shelf.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(dir=shelf))
            self._lock = _locked(self._folder)
        except OSError as error:
            raise InputError(f"cannot keep results in {shelf}: {error.strerror}. Set KERNELPICK_CACHE") from None
        super().__init__(self._folder / _FILE)
        self._outbox = _Outbox(self)
        self.name = self._server.name

    def close(self) -> None:
        try:
            self._send_news()
            shutil.rmtree(self._folder, ignore_errors=True)
        except KernelpickError as error:
            _log.warning("%s. %s", error, self._kept_note)
        finally:
            super().close()
            self._lock.close()

    @property
    def _kept_note(self) -> str:
        return f"The results are kept in {self._folder / _FILE}, and the next run through this server uploads them"

    # Writing

    def begin_campaign(
        self, definition: Mapping[str, Any], target: str, toolchain: Mapping[str, str], specs: Iterable[OpSpec]
    ) -> int:
        known = {name: content_hash(spec.to_dict()) for name, spec in self.compose().ops.items()}
        with self._database.transaction(Access.HISTORY) as connection:
            for spec in specs:
                if known.get(spec.name) != content_hash(spec.to_dict()):
                    standing.record_description(connection, self.channel, spec)
        campaign = super().begin_campaign(definition, target, toolchain, ())
        self._beat(campaign)
        return campaign

    def _beat(self, campaign: int) -> None:
        with self._weathering():
            self._flush()

    def end_campaign(self, campaign: int, status: str) -> None:
        super().end_campaign(campaign, status)
        self._beat(campaign)

    def promote(
        self,
        campaign: int,
        promotion: Promotion,
        results: Mapping[str, Any],
        replacing: Promotion | EllipsisType | None = ...,
    ) -> bool:
        """The server judges `replacing` when the promotion reaches it, however late that is."""
        judged = {} if replacing is ... else {transfer.REPLACES: transfer.fingerprint(replacing)}
        super().promote(campaign, promotion, {**results, **judged})
        self._promotions[promotion.subject] = promotion
        return transfer.fingerprint(self.promotion(promotion.subject)) == transfer.fingerprint(promotion)

    def publish(self, reason: str, max_regression: float | None = None) -> Snapshot:
        report = self._deliver(publish_as=reason)
        warn_of(report["carried"])
        return Deferred(report["snapshot"], lambda: self._snapshot(f"/v1/snapshots/{report['snapshot']}"))

    def add_comparison(self, content: Mapping[str, Any]) -> None:
        super().add_comparison(content)
        self._deliver()

    def _deliver(self, publish_as: str | None = None) -> Any:
        """Sends all, and waits out a restart of the server."""
        deadline = time.monotonic() + self._patience_s
        while True:
            try:
                return self._flush(publish_as)
            except KernelpickError as error:
                if not isinstance(error, ServerError) or time.monotonic() > deadline:
                    raise KernelpickError(f"{error}. {self._kept_note}") from None
            time.sleep(_RETRY_S)

    def _send_news(self) -> None:
        """Before each read. During a run only the heartbeat tries a server that is down, so no trial waits for it."""
        if self._is_down and self._beating:
            raise ServerError(f"{self._server.name} is down")
        if self._outbox.has_news():
            self._flush()

    def _flush(self, publish_as: str | None = None) -> Any:
        with self._sending:
            for content, is_last in self._outbox.parts():
                report = self._upload(content, publish_as if is_last else None)
            return report

    def _upload(self, content: Mapping[str, list[bundle.Record]], publish_as: str | None = None) -> Any:
        query = {"publish": "false"} if publish_as is None else {"reason": ascii(publish_as)[1:-1][:200]}
        report = self._document(self._ask("/v1/bundles", query, body=bundle.write(content).encode()))
        for conflict in report["conflicts"]:
            _log.warning("%s", conflict)
        return report

    def _send_leftovers(self, shelf: Path) -> None:
        for file in sorted(shelf.glob(f"*/{_FILE}"), key=lambda file: file.parent.stat().st_mtime):
            try:
                with _locked(file.parent), Store(file) as store:
                    for run in store.campaigns():
                        if not run["finished_at"]:
                            store.end_campaign(run["id"], "interrupted")
                    for content, _ in _Outbox(store).parts():
                        self._upload(content)
                    shutil.rmtree(file.parent)
                _log.warning("uploaded the results that an earlier run had left in %s", file)
            except (BlockingIOError, FileNotFoundError):  # Its tuner is at work, or has just finished.
                continue
            except (KernelpickError, OSError) as error:
                _log.warning("the results in %s are still not uploaded: %s", file, error)

    # Reading. While the server is down, a run goes on with what it last heard and what it has measured.

    def compose(self) -> Snapshot:
        return self._snapshot("/v1/pending")

    def live_snapshot(self) -> Snapshot:
        return self._snapshot("/v1/export/snapshot")

    def live_digest(self) -> str:
        return self.live_snapshot().digest

    def _snapshot(self, path: str) -> Snapshot:
        held = self._snapshots.get(path)
        with self._weathering() if held else contextlib.nullcontext():
            self._send_news()
            reply = self._ask(path, headers={"If-None-Match": f'"{held.digest}"'} if held else {})
            if reply.status != 304:
                self._snapshots[path] = Snapshot.from_json(reply.body, f"the answer of {self._server.name}")
        return self._snapshots[path]

    def _results(self, subject: Subject, kind: str) -> Any:
        with self._weathering():
            self._send_news()
            return self._document(self._ask(f"/v1/results/{kind}", rows.subject_row(subject)))[kind]
        return None

    def trials(self, subject: Subject) -> list[Trial]:
        found = self._results(subject, "trials")
        return super().trials(subject) if found is None else list(map(rows.trial_from, found))

    def builds(self, subject: Subject) -> list[Build]:
        found = self._results(subject, "builds")
        return super().builds(subject) if found is None else list(map(rows.build_from, found))

    def promotion(self, subject: Subject) -> Promotion | None:
        if (found := self._results(subject, "promotions")) is not None:
            own = (rows.promotion_from(row | rows.subject_row(subject)) for row in found)
            self._promotions[subject] = next(own, None)
        return self._promotions.get(subject)

    def subjects(self, op: str) -> list[Subject]:
        with self._weathering():
            self._send_news()
            return list(map(rows.subject_from, self._document(self._ask("/v1/subjects", {"op": op}))["subjects"]))
        return super().subjects(op)

    def usage(self, target: str | None = None, channel: str | None = None) -> list[Usage]:
        with self._weathering():
            self._traffic = self._document(self._ask("/v1/usage"))
        counts = (
            each | {name: Values(each[name]) for name in ("toolchain", "shape")} for each in self._traffic["counts"]
        )
        return [Usage(**each) for each in counts if target in (None, each["target"])]

    def held_back(self) -> set[Subject]:
        """As of the last `usage`."""
        return set(map(rows.subject_from, self._traffic["held_back"]))

    # The wire

    @contextlib.contextmanager
    def _weathering(self) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            if not self._is_down:
                _log.warning("%s; going on, and trying again", error)
            self._is_down = True

    def _ask(self, path: str, query: Mapping[str, str] = Values(), **more: Any) -> Reply:
        reply = self._server.demand(path, self._token, {**query, "channel": self._theirs}, **more)
        self._is_down = False
        return reply

    def _document(self, reply: Reply) -> Any:
        try:
            return encoding.loads(reply.body)
        except (ValueError, RecursionError):
            raise ServerError(f"{self._server.name} did not answer with JSON. Is it a kernelpick server?") from None


class _Outbox:
    """Tracks how much of a database has been sent."""

    def __init__(self, store: Store) -> None:
        self._database = store._database
        self._sent = dict.fromkeys(("ops", "builds", "trials", "promotions", "comparisons"), 0)
        self._ended: set[int] = set()

    def _state(self, connection: sa.Connection) -> tuple[dict[str, int], dict[int, bool]]:
        newest = {k: connection.scalar(sa.select(sa.func.max(tables.metadata.tables[k].c.id))) or 0 for k in self._sent}
        runs = connection.execute(sa.select(tables.campaigns.c.id, tables.campaigns.c.finished_at))
        return newest, {id_: bool(ended) for id_, ended in runs if id_ not in self._ended}

    def has_news(self) -> bool:
        with self._database.transaction(Access.READ) as connection:
            newest, runs = self._state(connection)
        return newest != self._sent or any(runs.values())

    def parts(self) -> Iterator[tuple[dict[str, list[bundle.Record]], bool]]:
        """At least one, each with whether it is the last. A part counts as sent once the next is asked for."""
        is_last = False
        while not is_last:
            with self._database.transaction(Access.READ) as connection:
                newest, runs = self._state(connection)
                upto = {kind: min(last, self._sent[kind] + _PART) for kind, last in newest.items()}
                ids = {kind: range(self._sent[kind] + 1, last + 1) for kind, last in upto.items()}
                ids["campaigns"] = range(min(runs, default=2**31 - 1), 2**31 - 1)
                content = transfer.gather(connection, View.pending(STABLE), ids)
            yield content, (is_last := upto == newest)
            self._sent = upto
        self._ended |= {id_ for id_, ended in runs.items() if ended}


def _locked(folder: Path) -> IO[bytes]:
    """The lock goes when the file is closed, or its process killed."""
    file = (folder / _LOCK).open("wb")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file
