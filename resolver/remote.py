"""Talking to a kernelpick server."""

from __future__ import annotations

import json
from collections.abc import Sequence

from kernelpick.core.endpoint import Endpoint, Reply, ServerError, check_token
from kernelpick.core.errors import InputError
from kernelpick.core.settings import Settings
from kernelpick.core.snapshot.channels import HEADER, STABLE, UnknownChannelError, parse_channel
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.usage.counts import Usage
from kernelpick.core.values import spell


class NoSuchChannel(ServerError, UnknownChannelError):
    """An error at the start. To a resolver that is running, it is one more way for its server to fail."""


class Server(Endpoint):
    def __init__(self, url: str, timeout_s: float, settings: Settings) -> None:
        super().__init__(url, timeout_s)
        for token in (settings.token, settings.report_token):
            check_token(token, "KERNELPICK_TOKEN and KERNELPICK_REPORT_TOKEN")
        self._settings, self.channel = settings, parse_channel(settings.channel)

    def live(self, known: str | None = None) -> tuple[Snapshot, bytes] | None:
        """The channel's live snapshot and its document; None if its digest is `known`."""
        reply = self._request("/v1/snapshot", {"If-None-Match": f'"{known}"'} if known else {})
        if self.channel != STABLE and reply.headers.get(HEADER) != self.channel:
            raise NoSuchChannel(f"{self.name} knows no channels, so not {self.channel}. Upgrade it")
        return None if reply.status == 304 else (self._parse(reply.body), reply.body)

    def named(self, digest: str) -> tuple[Snapshot, bytes]:
        body = self._request(f"/v1/snapshots/{digest}", {}).body
        if (snapshot := self._parse(body)).digest != digest:
            raise ServerError(f"{self.name} answered with another snapshot, {snapshot.digest[:12]}")
        return snapshot, body

    def report(self, usages: Sequence[Usage]) -> str | None:
        """Gives the server's reason, if it rejected some of the counts."""
        counts = [
            {"op": u.op, "target": u.target, "toolchain": spell(u.toolchain, ","), "shape": u.shape}
            | {"hits": u.hits, "misses": u.misses}
            for u in usages
        ]
        receipt = self._request("/v1/usage", {}, json.dumps({"counts": counts}).encode())
        try:
            return str(json.loads(receipt.body)["reasons"][0])[:500]
        except (ValueError, LookupError, TypeError, RecursionError):
            return None

    def _parse(self, body: bytes) -> Snapshot:
        try:
            return Snapshot.from_json(body, "its answer")
        except InputError as error:
            raise ServerError(f"no snapshot from {self.name}: {error}") from None

    def _request(self, path: str, headers: dict[str, str], body: bytes | None = None) -> Reply:
        failed, token, variable = f"no snapshot from {self.name}", self._settings.token, "KERNELPICK_TOKEN"
        if body:
            failed, token = f"cannot report usage to {self.name}", self._settings.report_token
            variable = "KERNELPICK_REPORT_TOKEN"
        reply = self.request(
            failed, path, token, {} if self.channel == STABLE else {"channel": self.channel}, headers, body
        )
        if reply.status in (200, 202) or (reply.status == 304 and headers):
            return reply
        if reply.status == 404 and reply.detail.startswith("unknown channel"):
            raise NoSuchChannel(f"{failed}: {reply.detail}")
        fix = f". Set {variable} to the server's" if reply.status in (401, 403) else ""
        raise ServerError(f"{failed}: it answered with status {reply.status}{fix}")
