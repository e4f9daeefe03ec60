"""Where a database is, and how to name it without its password."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import sqlalchemy as sa

from kernelpick.core.errors import InputError

FORMS = "Give a file's path, sqlite:///PATH or postgresql://user@host/name"
_MEANT_FOR_POSTGRES = re.compile(r"^postgres(ql)?(\+\w+)?:|(^|\s)password\s*=")


def parse_url(location: str | os.PathLike[str]) -> sa.URL:
    # The messages leave the text out: it may hold a password.
    text = os.fspath(location)
    if "://" not in text and not _MEANT_FOR_POSTGRES.search(text):
        path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path's raises for an unknown user.
        return sa.URL.create("sqlite", database=str(path.absolute()))
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise InputError(f"the database URL cannot be read. {FORMS}") from None
    if url.get_backend_name() != "sqlite" and text.count("@") > 1:
        # The rest of the password would be taken for the host, and printed.
        raise InputError("the database URL has more than one @. Write one in a name or a password as %40")
    return url.set(drivername="postgresql+psycopg") if url.get_backend_name() in ("postgres", "postgresql") else url


def file_of(url: sa.URL) -> Path | None:
    if url.get_backend_name() != "sqlite":
        return None
    name = url.database or ""
    # SQLite's own URIs, as in sqlite:///file:tuned.db?mode=ro&uri=true.
    return Path(unquote(urlsplit(name).path) if name.startswith("file:") and "uri" in url.query else name)


def name_of(url: sa.URL) -> str:
    """Of a URL's options, only those that say where the server is: several others are secrets."""
    query = {name: value for name, value in url.query.items() if name in ("host", "port", "dbname", "service")}
    shown = url.set(drivername=url.get_backend_name(), query=query)
    return str(file_of(url) or shown.render_as_string(hide_password=True))
