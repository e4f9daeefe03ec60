"""The routes that give what was recorded and published: snapshots, ops and campaigns."""

import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import anyio
from fastapi import FastAPI, Header, HTTPException, Query, Response
from fastapi.concurrency import run_in_threadpool

from kernelpick.core.errors import InputError, KernelpickError, show
from kernelpick.core.hardware.target import parse_target
from kernelpick.service.live import Live
from kernelpick.service.problems import JSON, documented
from kernelpick.store import Store

_T = TypeVar("_T")
_READERS = 4


def add_catalog(app: FastAPI, live: Live) -> None:
    # Threads of their own, so that requests stuck on the database leave the common ones to lookups.
    readers = anyio.CapacityLimiter(_READERS)

    async def read(query: Callable[[Store], _T]) -> _T:
        try:
            return await anyio.to_thread.run_sync(query, live.store(), abandon_on_cancel=True, limiter=readers)
        except InputError as error:
            # A damaged database is bad input to whoever named it, but no fault of a request.
            raise KernelpickError(str(error)) from None

    @app.get(
        "/v1/snapshot", responses=documented(422, 503) | {304: {"description": "The caller has the live snapshot."}}
    )
    async def live_snapshot(
        target: Annotated[str | None, Query(description="Leaves out other architectures' winners.")] = None,
        if_none_match: Annotated[str, Header()] = "",
    ) -> Response:
        """The live snapshot. Its digest is the ETag."""
        arch, answers = parse_target(target).arch if target else None, live.published()
        headers = {"ETag": f'"{answers.snapshot.digest}"', "Cache-Control": "no-cache"}
        if {headers["ETag"], "*"} & {tag.strip().removeprefix("W/") for tag in if_none_match.split(",")}:
            return Response(status_code=304, headers=headers)
        return Response(await run_in_threadpool(answers.document, arch), media_type=JSON, headers=headers)

    @app.get("/v1/snapshots/{digest}", responses=documented(404, 422, 503))
    async def snapshot_by_digest(digest: str) -> Response:
        """Any snapshot that was ever published."""
        answers = live.published()
        if digest == answers.snapshot.digest:
            document = await run_in_threadpool(answers.document, None)
        elif re.fullmatch("[0-9a-f]{64}", digest) and (snapshot := await read(lambda store: store.snapshot(digest))):
            document = await run_in_threadpool(snapshot.to_json)
        else:
            raise HTTPException(404, f"no snapshot {show(digest)}; the live one is {answers.snapshot.digest}")
        return Response(document, media_type=JSON, headers={"ETag": f'"{digest}"'})

    @app.get("/v1/ops", responses=documented(503))
    async def ops() -> dict[str, Any]:
        """Every op, with its fields, variants, rules and defaults."""
        return {"ops": [spec.describe() for _, spec in sorted(live.published().snapshot.ops.items())]}

    @app.get("/v1/campaigns", responses=documented(503))
    async def campaigns() -> dict[str, Any]:
        """The latest 100 runs, newest first."""
        return {"campaigns": await read(Store.campaigns)}
