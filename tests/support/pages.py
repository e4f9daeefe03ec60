"""The dashboard's pages without a browser or a second process, for tests of what they say."""

import contextlib
import html
import re

import httpx
from anyio.from_thread import start_blocking_portal
from fastapi import FastAPI

from kernelpick.service.dashboard.routes import add_dashboard
from kernelpick.service.live import Live
from kernelpick.service.middleware.auth import Tokens


def words(page):
    """Its text, with each command in backticks as in a message."""
    body = re.sub(r"</?code>|</?pre>", "`", re.sub(r"(?s)<(style|svg)\b.*?</\1>", "", page))
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def commands(text):
    return re.findall(r"`(kernelpick [^`]+)`", text)


@contextlib.contextmanager
def dashboard(db, read=None, report=None):
    """Gives a function from an address to its HTML."""
    with start_blocking_portal() as portal, contextlib.closing(Live(db)) as live:
        add_dashboard(app := FastAPI(), live, Tokens(read, report))
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
        yield lambda address: portal.call(client.get, f"/{address}").raise_for_status().text
