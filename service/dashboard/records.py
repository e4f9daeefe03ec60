"""The pages that are made of the database's records, each from its query to its HTML."""

from __future__ import annotations

import functools
import time

from kernelpick.core.lookup.diff import describe, diff
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.service.dashboard import campaign
from kernelpick.service.dashboard.index import PAGE
from kernelpick.service.dashboard.site import NotFound, Query, number_in, render_page
from kernelpick.service.dashboard.status import status_of
from kernelpick.service.live import Live
from kernelpick.store import Store, comparisons, history

_MAX_CHANGES = 500
_JUDGING_S = 0.5


class RecordPages:
    """One channel's. Each waits for the database as long as that takes."""

    def __init__(self, live: Live, channel: str) -> None:
        self._live, self._channel = live, channel
        self._render = functools.partial(render_page, live, channel)
        self._endings: dict[int, str] = {}

    @property
    def _store(self) -> Store:
        return self._live.store(self._channel)

    def comparisons(self, query: Query) -> str:
        found = self._store.comparisons()
        limit = len(found) if len(found) == comparisons.MAX_READ else None
        return self._render("comparisons", series=comparisons.by_series(found), limit=limit)

    def campaigns(self, query: Query) -> str:
        """An ended run is judged once. Those that there is no time for show the store's word until the next visit."""
        store, deadline, endings = self._store, time.monotonic() + _JUDGING_S, self._endings
        runs, words = store.campaigns(), dict[int, str]()
        for run in runs:
            if run["id"] in endings:
                words[run["id"]] = endings[run["id"]]
            elif time.monotonic() < deadline and (progress := store.progress(run["id"])):
                words[run["id"]] = status_of(progress).word
        self._endings = {run["id"]: words[run["id"]] for run in runs if run["finished_at"] and run["id"] in words}
        return self._render("campaigns", runs=runs, words=words)

    def campaign(self, query: Query) -> str:
        store, run = self._store, number_in(query, "id")
        if (progress := store.progress(run)) is None:
            raise NotFound(f"there is no campaign {run}. See Campaigns")
        shown, wanted = campaign.overall(store, progress, number_in(query, "page", 1)), number_in(query, "family", 0)
        # By default the first; in a running campaign, one that is under way.
        is_running, families = progress.status == "running", [line.family for line in shown["lines"] if line.family]
        ranked = sorted(families, key=lambda f: (f.id != wanted, is_running and (f.is_own or not f.new)))
        search = campaign.search_of(store, progress, ranked[0]) if ranked else None
        return self._render("campaign", search=search, **shown)

    def snapshots(self, query: Query) -> str:
        entries, overrides = self._store.history(), self._store.overrides()
        pairs = list(zip(entries, [None, *entries], strict=False))
        return self._render("snapshots", pairs=pairs[::-1][:PAGE], total=len(entries), overrides=overrides)

    def diff(self, query: Query) -> str:
        store = self._store
        entries = store.history()
        old, new = (self._snapshot(history.find(entries, query.get(name, "")).digest) for name in ("old", "new"))
        result = diff(old, new, store.trials, store.promotions, most_families=PAGE)
        return self._render("diff", result=result, changes=result.changes[:_MAX_CHANGES], describe=describe)

    def _snapshot(self, digest: str) -> Snapshot:
        live = self._live.published(self._channel).snapshot
        if snapshot := live if digest == live.digest else self._store.snapshot(digest):
            return snapshot
        raise NotFound(f"snapshot {digest[:12]} was pruned, or is lost")
