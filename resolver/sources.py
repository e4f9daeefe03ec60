"""Where a resolver's snapshots come from: a server, with a cache on disk; a file; or the package."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from kernelpick.core.endpoint import ServerError, is_url, without_secrets
from kernelpick.core.errors import InputError, KernelpickError, show
from kernelpick.core.settings import Settings
from kernelpick.core.snapshot.channels import STABLE
from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.core.usage.counts import Usage
from kernelpick.resolver.disk import LIVE, DiskCache
from kernelpick.resolver.remote import NoSuchChannel, Server

_log = logging.getLogger("kernelpick")
MAX_SECONDS = 86400
_LIKE_AN_ADDRESS = re.compile(r"[\w+]+://.*|([^/]*@)?[\w.-]+:[0-9]+/?|[^/]*:[^/]*@.*")


class PinError(KernelpickError):
    """The snapshot that was asked for by its digest cannot be had. No other is ever used in its place."""


def check_seconds(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value <= MAX_SECONDS:
        raise InputError(f"{name} must be above 0 and at most {MAX_SECONDS} seconds, got {show(value)}")


class Source:
    """`server` is None for a file or the package."""

    def __init__(self, location: str | os.PathLike[str] | None, timeout_s: float, settings: Settings) -> None:
        self.server: Server | None = None
        self._file: Path | None = None
        self._troubles: set[str] = set()
        self._unsaved: bytes | None = None
        self._live_size: int | None = None
        if location is None:
            return
        if not isinstance(location, str | os.PathLike):
            raise InputError(f"a source is a server's URL or a snapshot file's path, got {show(location)}")
        if isinstance(location, str) and is_url(location):
            check_seconds("timeout_s", timeout_s)
            self.server = Server(location, timeout_s, settings)
            channel = "" if self.server.channel == STABLE else f" {self.server.channel}"
            self._disk = DiskCache(settings.cache_folder, self.server.name + self.server.query + channel)
            return
        path = os.path.expanduser(location)  # noqa: PTH111 - Path's raises for an unknown user.
        if _LIKE_AN_ADDRESS.fullmatch(path) and not os.path.exists(path):  # noqa: PTH110 - Path's can raise.
            raise InputError(
                f"{show(without_secrets(path))} is neither a snapshot file nor a server's URL, "
                "which begins with http:// or https://"
            )
        self._file = Path(path)

    def local(self) -> Snapshot:
        return Snapshot.from_file(self._file) if self._file else shipped()

    def first(self) -> Snapshot:
        """A server that cannot answer must not stop an engine, so it gives way to the cache or the package."""
        if not (server := self.server):
            return self.local()
        cached, self._live_size = self._disk.read(LIVE), self._disk.size(LIVE)
        try:
            fetched = server.live(cached.digest if cached else None)
        except NoSuchChannel:
            raise
        except ServerError as error:
            instead = f"its last good snapshot, {cached.digest[:12]}" if cached else "the shipped winners"
            self.trouble("server", f"{error}; using {instead}")
            return cached or shipped()
        if fetched:
            self._keep(LIVE, fetched[1])
        return fetched[0] if fetched else cached or shipped()

    def follow(self, known: str, take: Callable[[Snapshot], None]) -> None:
        """Gives `take` the live snapshot, unless its digest is `known`. It is cached only once it was taken."""
        if not self.server:
            take(self.local())
            return
        is_damaged = self._unsaved is None and self._disk.size(LIVE) != self._live_size
        if fetched := self.server.live(None if is_damaged else known):
            take(fetched[0])
            self._keep(LIVE, fetched[1])
        elif self._unsaved:
            self._keep(LIVE, self._unsaved)

    def named(self, digest: object) -> Snapshot:
        if not isinstance(digest, str) or not re.fullmatch("[0-9a-f]{64}", digest):
            raise InputError(
                f"a snapshot's digest is 64 hex digits, got {show(digest)}. See `kernelpick snapshot list`"
            )
        if not (server := self.server):
            if (snapshot := self.local()).digest != digest:
                raise PinError(
                    f"{self._file or 'the package'} holds snapshot {snapshot.digest[:12]}, not {digest[:12]}"
                )
            return snapshot
        for name in (digest, LIVE, None):
            if (found := self._disk.read(name) if name else shipped()) and found.digest == digest:
                if name == LIVE:  # Whoever follows the server will overwrite that file.
                    self._keep(digest, found.to_json().encode())
                return found
        try:
            snapshot, document = server.named(digest)
        except ServerError as error:
            raise PinError(f"snapshot {digest[:12]} is not cached, and cannot be fetched: {error}") from None
        self._keep(digest, document)
        return snapshot

    def report(self, usages: Sequence[Usage]) -> None:
        if self.server and (reason := self.server.report(usages)):
            self.trouble("rejected", f"{self.server.name} rejected some usage counts, as in: {reason}")

    def _keep(self, name: str, document: bytes) -> None:
        try:
            self._disk.write(name, document)
        except OSError as error:
            if name == LIVE:
                self._unsaved = document
            self.trouble(
                "disk", f"cannot cache snapshots in {self._disk.folder}: {error.strerror}. Set KERNELPICK_CACHE"
            )
        else:
            if name == LIVE:
                self._unsaved, self._live_size = None, len(document)

    def trouble(self, kind: str, message: str | None) -> None:
        """Warns once for each kind of trouble, until a `message` of None says that it has passed."""
        if message is None:
            self._troubles.discard(kind)
        elif kind not in self._troubles:
            self._troubles.add(kind)
            _log.warning("kernelpick: %s", message)


def fetch(location: str | os.PathLike[str], timeout_s: float, channel: str | None = None) -> Snapshot:
    """The live snapshot of `channel` or else KERNELPICK_CHANNEL, with no cache and no falling back."""
    settings = Settings.from_environment()
    source = Source(location, timeout_s, replace(settings, channel=channel or settings.channel))
    return fetched[0] if source.server and (fetched := source.server.live()) else source.local()
