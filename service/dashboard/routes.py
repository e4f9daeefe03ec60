"""The dashboard's routes. They are for people, and no part of the API."""

import functools

import anyio
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.core.snapshot.channels import STABLE, UnknownChannelError, parse_channel
from kernelpick.service.dashboard.pages import NotFound, Pages, Query
from kernelpick.service.dashboard.rendering import CHANNEL
from kernelpick.service.live import Live

_NAMES = ("families", "family", "campaigns", "campaign", "snapshots", "diff", "which")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def add_dashboard(app: FastAPI, live: Live, guarded: bool) -> None:
    pages = functools.cache(functools.partial(Pages, live, guarded))
    # One thread, so that viewers take little of the interpreter from lookups.
    viewers = anyio.CapacityLimiter(1)

    def render(name: str, query: Query, base_url: str) -> HTMLResponse:
        channel = STABLE
        try:
            if (asked := parse_channel(query.get("channel"))) != STABLE:
                channel = live.published(asked).channel
            CHANNEL.set(channel)
            return HTMLResponse(getattr(pages(channel), name)(query, base_url), headers=_HEADERS)
        except KernelpickError as error:
            is_missing = isinstance(error, NotFound | UnknownChannelError)
            status = 404 if is_missing else 422 if isinstance(error, InputError) else 503
            return HTMLResponse(pages(channel).problem(str(error)), status, _HEADERS)

    def add(path: str, name: str) -> None:
        async def show(request: Request) -> HTMLResponse:
            arguments = name, request.query_params, str(request.base_url)
            return await anyio.to_thread.run_sync(render, *arguments, abandon_on_cancel=True, limiter=viewers)

        app.get(path, include_in_schema=False)(show)

    add("/", "overview")
    for name in _NAMES:
        add(f"/{name}", name)
