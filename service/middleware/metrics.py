"""Prometheus metrics. No label holds text that a caller chose, so their number is bounded."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import InfoMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from kernelpick.service.live import Live

# Where this is set as prometheus-client is imported, processes keep their values in files in that folder.
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS_S = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)


class Metrics:
    def __init__(self, live: Live) -> None:
        self._live = live
        self._registry = CollectorRegistry()
        self._registry.register(_Served(live))
        own: CollectorRegistry | None = self._registry
        if SHARED_FOLDER in os.environ:
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
            own = None
        counter = functools.partial(Counter, namespace="kernelpick", registry=own)
        gauge = functools.partial(Gauge, namespace="kernelpick", registry=own)
        seconds = Histogram(
            "kernelpick_request_seconds", "Time to answer.", ["route"], registry=own, buckets=_BUCKETS_S
        )
        # Finding a label's child costs more than counting does.
        self._seconds = functools.cache(seconds.labels)
        self._requests = functools.cache(counter("requests", "Requests answered.", ["route", "status"]).labels)
        self._lookups = functools.cache(counter("lookups", "Lookups over HTTP.", ["op", "match"]).labels)
        self._dropped = counter("usage_dropped", "Usage counts for which there was no room.", ["where"])
        self._lines_dropped = counter("log_lines_dropped", "Log lines lost because stderr was not read.")
        self._ready = gauge("ready", "Whether every worker has a published snapshot.", multiprocess_mode="livemin")
        self._up = gauge("database_up", "Whether every worker reaches the database.", multiprocess_mode="livemin")
        self._buffered = gauge("usage_buffered", "Usage keys not yet written.", multiprocess_mode="livesum")
        for where in ("buffer", "database"):
            self._dropped.labels(where)
        self.sample(buffered=0)

    def request(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)

    def lookup(self, op: str, match: str) -> None:
        self._lookups(op, match).inc()

    def usage_dropped(self, where: str, keys: int) -> None:
        self._dropped.labels(where).inc(keys)

    def log_line_dropped(self) -> None:
        self._lines_dropped.inc()

    def sample(self, buffered: int) -> None:
        """Each worker does this often, since any other may be the one that is scraped."""
        self._ready.set(self._live.ready)
        self._up.set(self._live.database_up)
        self._buffered.set(buffered)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _Served(Collector):
    """Read at the scrape: a gauge in the shared folder would keep a series for every digest there ever was."""

    def __init__(self, live: Live) -> None:
        self._live = live

    def collect(self) -> Iterator[Metric]:
        digest = self._live.answers.snapshot.digest
        yield InfoMetricFamily("kernelpick_snapshot", "The snapshot being served.", {"digest": digest})
