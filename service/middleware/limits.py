"""Refuses an oversized request before it is parsed."""

from __future__ import annotations

import asyncio
import itertools

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelpick.service.middleware.auth import WRITE, needed_token, route_path
from kernelpick.service.problems import problem
from kernelpick.store.bundle import MAX_UPLOAD_BYTES

MAX_URL_BYTES = 2048
MAX_BODY_BYTES = 2**20
MAX_DEPTH = 8
BODY_TIMEOUT_S = 30
_TOO_DEEP = f"the body is nested over {MAX_DEPTH} levels deep; a shape holds plain values only"
# As signed bytes, an opening bracket is 1 and a closing one -1.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[{]}")


class Limits:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                is_upload = needed_token(scope["method"], route_path(scope)) == WRITE
                limit = MAX_UPLOAD_BYTES if is_upload else MAX_BODY_BYTES
                _check_head(scope, limit)
                if scope["method"] == "POST":  # No other method's body is ever read.
                    body = await _body(receive, limit)
                    if not is_upload and _depth(body) > MAX_DEPTH:  # A bundle has its own limits.
                        raise HTTPException(422, _TOO_DEEP)
                    receive = _replay(body, receive)
            except HTTPException as refusal:
                await problem(refusal.status_code, refusal.detail)(scope, receive, send)
                return
        await self._app(scope, receive, send)


def _too_large(limit: int) -> HTTPException:
    return HTTPException(413, f"the body is over the {limit >> 20} MiB limit; send smaller batches")


def _check_head(scope: Scope, limit: int) -> None:
    if len(scope.get("raw_path") or scope["path"]) + len(scope["query_string"]) > MAX_URL_BYTES:
        raise HTTPException(414, f"the URL is over the limit of {MAX_URL_BYTES} bytes; send only the op's fields")
    for name, value in scope["headers"]:
        if name == b"content-length" and value.isdigit() and float(value) > limit:
            raise _too_large(limit)


async def _body(receive: Receive, limit: int) -> bytes:
    body, more = bytearray(), True
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise HTTPException(400, "the connection closed before the body ended; send it again")
                body += message.get("body", b"")
                more = message.get("more_body", False)
                if len(body) > limit:
                    raise _too_large(limit)
    except TimeoutError:
        raise HTTPException(408, f"the body took over {BODY_TIMEOUT_S} s to arrive; send it again") from None
    return bytes(body)


def _depth(text: bytes) -> int:
    """How deeply JSON is nested, in linear time and without building it."""
    outside_strings = b"".join(text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    steps = memoryview(outside_strings.translate(_STEPS, _NOT_BRACKETS)).cast("b")
    return max(itertools.accumulate(steps), default=0)


def _replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replayed() -> Message:
        return unread.pop() if unread else await receive()

    return replayed
