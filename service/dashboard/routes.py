"""The dashboard's routes. They are for people, and no part of the API."""

from collections.abc import Callable

import anyio
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.service.dashboard.pages import NotFound, Pages, Query
from kernelpick.service.live import Live

_NAMES = ("families", "family", "campaigns", "campaign", "snapshots", "diff", "which")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def add_dashboard(app: FastAPI, live: Live, guarded: bool) -> None:
    pages = Pages(live, guarded)
    # One thread, so that viewers take little of the interpreter from lookups.
    viewers = anyio.CapacityLimiter(1)

    def add(path: str, page: Callable[[Query, str], str]) -> None:
        async def show(request: Request) -> HTMLResponse:
            try:
                arguments = request.query_params, str(request.base_url)
                html = await anyio.to_thread.run_sync(page, *arguments, abandon_on_cancel=True, limiter=viewers)
            except KernelpickError as error:
                status = 404 if isinstance(error, NotFound) else 422 if isinstance(error, InputError) else 503
                return HTMLResponse(pages.problem(str(error)), status, _HEADERS)
            return HTMLResponse(html, headers=_HEADERS)

        app.get(path, include_in_schema=False)(show)

    add("/", pages.overview)
    for name in _NAMES:
        add(f"/{name}", getattr(pages, name))
