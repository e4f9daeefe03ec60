"""The route that gives what `kernelpick export` writes."""

import io
import tarfile
import time
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException, Query, Response

from kernelpick.core.errors import unknown
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.channels import STABLE, parse_channel
from kernelpick.core.values import canonical_json
from kernelpick.service.api.fetches import Fetches
from kernelpick.service.api.reading import Channel, Reader, tagged
from kernelpick.service.live import Live
from kernelpick.service.problems import JSON, UNCHANGED, documented
from kernelpick.store import Store

TAR = "application/x-tar"
# The writers of engines' files lie above the server, and register themselves here.
_WRITERS = "kernelpick.exports"


def add_exports(app: FastAPI, live: Live, reader: Reader, fetches: Fetches) -> None:
    @app.get(
        "/v1/export/{format}", responses=documented(404, 422, 503) | UNCHANGED | {200: {"content": {TAR: {}, JSON: {}}}}
    )
    async def export(
        format: str,
        target: Annotated[str | None, Query(description="Only what is read on this target.")] = None,
        channel: Channel = STABLE,
        trials: Annotated[bool, Query(description="Whether a bundle has the trials and builds.")] = True,
        accept: Annotated[str, Header()] = "",
        if_none_match: Annotated[str, Header()] = "",
    ) -> Response:
        """An engine's files as a tar archive, or with `Accept: application/json` as `{"files", "notes"}`.

        The formats `snapshot` and `bundle` give that one document.
        """
        device = parse_target(target) if target else None
        if format == "bundle":
            return Response((await reader.read(lambda store: store.export_bundle(trials), channel))[0], media_type=JSON)
        writers = {entry.name: entry for entry in entry_points(group=_WRITERS)}
        if format not in (valid := [*writers, "snapshot", "bundle"]):
            raise HTTPException(404, unknown("format", format, valid))
        # From the database, so that a pod that starts just after a publish gets that publish.
        snapshot = await reader.read(Store.live_snapshot, channel)
        if format == "snapshot":
            fetches.add(snapshot.digest)
            return await tagged(
                snapshot.digest, channel, if_none_match, lambda: snapshot.to_json(device.arch if device else None)
            )
        store, write = live.store(parse_channel(channel)), writers[format].load
        files, notes = await reader.run(lambda: write()(lambda: snapshot, store.imported_rows, device, store.usage))
        if JSON in accept:
            return Response(canonical_json({"files": files, "notes": notes}), media_type=JSON)
        return Response(await reader.run(lambda: _archive(files)), media_type=TAR)


def _archive(files: Mapping[str, str]) -> bytes:
    """Without files it is an empty archive, so that a pod starts on the engine's own."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, text in sorted(files.items()):
            entry, content = tarfile.TarInfo(name), text.encode()
            entry.size, entry.mtime = len(content), int(time.time())
            archive.addfile(entry, io.BytesIO(content))
    return out.getvalue()
