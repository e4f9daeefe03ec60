"""The routes that give what was recorded and published: snapshots, channels, ops and campaigns."""

import re
from typing import Annotated, Any

from fastapi import FastAPI, Header, HTTPException, Query, Response
from fastapi.concurrency import run_in_threadpool

from kernelpick.core.errors import show
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.channels import STABLE
from kernelpick.service.api.fetches import Fetches
from kernelpick.service.api.reading import Channel, Reader, tagged
from kernelpick.service.api.schemas import SnapshotDocument
from kernelpick.service.live import Live
from kernelpick.service.problems import JSON, UNCHANGED, documented
from kernelpick.store import Store


def add_catalog(app: FastAPI, live: Live, reader: Reader, fetches: Fetches) -> None:
    @app.get("/v1/snapshot", response_model=SnapshotDocument, responses=documented(404, 422, 503) | UNCHANGED)
    async def live_snapshot(
        target: Annotated[str | None, Query(description="Leaves out other architectures' winners.")] = None,
        channel: Channel = STABLE,
        if_none_match: Annotated[str, Header()] = "",
    ) -> Response:
        """A channel's live snapshot. Its digest is the ETag."""
        arch, answers = parse_target(target).arch if target else None, await reader.published(channel)
        fetches.add(answers.snapshot.digest)
        return await tagged(answers.snapshot.digest, channel, if_none_match, lambda: answers.document(arch))

    @app.get("/v1/snapshots/{digest}", response_model=SnapshotDocument, responses=documented(404, 422, 503))
    async def snapshot_by_digest(digest: str) -> Response:
        """Any snapshot that was published in any channel, unless it was pruned."""
        stable = live.published().snapshot.digest
        if answers := next((each for each in live.channels.values() if each.snapshot.digest == digest), None):
            document = await run_in_threadpool(answers.document, None)
        elif re.fullmatch("[0-9a-f]{64}", digest) and (snapshot := await reader.read(lambda s: s.snapshot(digest))):
            document = await run_in_threadpool(snapshot.to_json)
        else:
            raise HTTPException(404, f"no snapshot {show(digest)}, or it was pruned; the live one is {stable}")
        fetches.add(digest)
        return Response(document, media_type=JSON, headers={"ETag": f'"{digest}"'})

    @app.get("/v1/channels", responses=documented(503))
    async def channels() -> dict[str, dict[str, str]]:
        """Each channel's live digest."""
        live.published()
        return {"channels": {name: answers.snapshot.digest for name, answers in live.channels.items()}}

    @app.get("/v1/ops", responses=documented(404, 422, 503))
    async def ops(channel: Channel = STABLE) -> dict[str, Any]:
        """Every op, with its fields, variants, rules and defaults."""
        return {"ops": [spec.describe() for _, spec in sorted((await reader.published(channel)).snapshot.ops.items())]}

    @app.get("/v1/campaigns", responses=documented(503))
    async def campaigns() -> dict[str, Any]:
        """The latest 100 runs of all channels, newest first. One whose heartbeat has stopped is `interrupted`."""
        return {"campaigns": await reader.read(Store.campaigns)}
