"""Tokens: one to read, another to report, a third to upload."""

from __future__ import annotations

import base64
import hashlib
import hmac
import itertools
import re
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Receive, Scope, Send

from kernelpick.core.errors import InputError
from kernelpick.core.settings import Settings
from kernelpick.core.snapshot.channels import parse_channel
from kernelpick.service.problems import problem

READ, REPORT, WRITE = "KERNELPICK_TOKEN", "KERNELPICK_REPORT_TOKEN", "KERNELPICK_WRITE_TOKEN"
OPEN_PATHS = ("/healthz", "/readyz")
REPORT_PATH, UPLOAD_PATH = "/v1/usage", "/v1/bundles"
_ACTIONS = {READ: ("reading", "reads"), REPORT: ("reporting", "reports"), WRITE: ("uploading", "uploads")}
_SENDABLE = re.compile(r"[!-~]{1,512}")


@dataclass(frozen=True)
class Tokens:
    read: str | None = field(repr=False)
    report: str | None = field(repr=False)
    write: str | None = field(default=None, repr=False)
    write_channel: str | None = None

    def __post_init__(self) -> None:
        for name, token in self.by_name.items():
            if not _SENDABLE.fullmatch(token):
                raise InputError(
                    f"{name} must be at most 512 ASCII characters, with no spaces. Make one with `openssl rand -hex 32`"
                )
        for (one, first), (other, second) in itertools.combinations(self.by_name.items(), 2):
            if first == second:
                raise InputError(f"{one} and {other} are the same, so each would grant the other. Change one")
        parse_channel(self.write_channel)

    @classmethod
    def from_environment(
        cls, read: str | None = None, report: str | None = None, write: str | None = None, channel: str | None = None
    ) -> Tokens:
        """What is given takes the place of its variable."""
        env = Settings.from_environment()
        return cls(
            read or env.token, report or env.report_token, write or env.write_token, channel or env.write_channel
        )

    @property
    def by_name(self) -> dict[str, str]:
        return {name: token for name, token in ((READ, self.read), (REPORT, self.report), (WRITE, self.write)) if token}


def route_path(scope: Scope) -> str:
    path, root = scope["path"], scope.get("root_path", "")
    return str(path[len(root) :] if path.startswith(f"{root}/") else path)


def needed_token(method: str, path: str) -> str:
    # By prefix, since the router also takes a path with a slash or a newline after it.
    if method == "POST" and path.startswith((REPORT_PATH, UPLOAD_PATH)):
        return REPORT if path.startswith(REPORT_PATH) else WRITE
    return READ


class Guard:
    """Stands before routing, so a new route is guarded unless it is listed here, and no refused body is read."""

    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        # Hashes are of one length, so that comparing them does not reveal a token's.
        self._hashes = {name: hashlib.sha256(token.encode()).digest() for name, token in tokens.by_name.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        if refusal is None:
            await self._app(scope, receive, send)
            return
        response = problem(*refusal)
        if response.status_code == 401:
            for scheme in ("Basic", "Bearer"):  # Basic makes a browser ask for the token.
                response.headers.append("WWW-Authenticate", f'{scheme} realm="kernelpick"')
        await response(scope, receive, send)

    def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        needed = needed_token(scope["method"], path := route_path(scope))
        is_open = READ not in self._hashes and needed != WRITE and needed not in self._hashes
        if is_open or path in OPEN_PATHS:
            return None
        action, things = _ACTIONS[needed]
        if needed not in self._hashes:
            return 403, f"this server takes no {things}. Start it with {needed} set, and send that token"
        fix = f"Send the server's {needed} as `Authorization: Bearer TOKEN`, or as the password of HTTP Basic"
        if not (given := _credential(scope)):
            return 401, f"{action} needs a token. {fix}"
        digest = hashlib.sha256(given).digest()
        held = [name for name, expected in self._hashes.items() if hmac.compare_digest(digest, expected)]
        # A tuner reads too, and is to need only one token.
        if needed in held or (needed == READ and WRITE in held):
            return None
        return (403, f"this token does not allow {action}. {fix}") if held else (401, f"the token is wrong. {fix}")


def _credential(scope: Scope) -> bytes:
    header: bytes = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
    scheme, _, credential = header.partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(credential.strip(), validate=True).partition(b":")[2]
        except ValueError:
            return b""
    return credential.strip() if scheme.lower() == b"bearer" else b""
