"""`kernelpick serve`."""

from __future__ import annotations

from typing import Annotated

import typer

from kernelpick.cli.common import Db, database, note, require


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8470,
    db: Db = None,
) -> None:
    """Answer lookups over HTTP."""
    require("server")
    from kernelpick.service import server

    server.serve(database(db), host, port, lambda url: note(f"serving on {url} (API docs at {url}/docs)"))
