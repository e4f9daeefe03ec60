"""`kernelpick serve`."""

from __future__ import annotations

from typing import Annotated

import typer

from kernelpick.cli.common import Db, database, note, require


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8470,
    workers: Annotated[int, typer.Option(min=1, max=256, help="How many processes answer.")] = 1,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Listen beyond loopback even without KERNELPICK_TOKEN.")
    ] = False,
    request_log: Annotated[bool, typer.Option(help="Write a line to stderr for each request.")] = True,
    db: Db = None,
) -> None:
    """Answer lookups over HTTP, and show the dashboard.

    Where they are set, callers need KERNELPICK_TOKEN to read and KERNELPICK_REPORT_TOKEN to report usage.
    Uploads are off without KERNELPICK_WRITE_TOKEN, and KERNELPICK_WRITE_CHANNEL limits them to one channel.
    """
    require("server")
    from kernelpick.service import server

    def ready(url: str) -> None:
        note(f"serving on {url} (the dashboard; the API is described at /docs)")

    server.serve(database(db), host, port, ready, workers=workers, no_auth=no_auth, request_log=request_log)
