"""Each page, from its query to its HTML."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Mapping
from typing import Any

from kernelpick.core.errors import InputError, KernelpickError, show
from kernelpick.core.hardware.target import PRODUCTS
from kernelpick.core.hardware.toolchain import differences
from kernelpick.core.lookup.diff import describe, diff
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.service.dashboard import campaign, overview, which
from kernelpick.service.dashboard.family import Winners, winners_of
from kernelpick.service.dashboard.index import PAGE, Index
from kernelpick.service.dashboard.overview import ReportedTraffic
from kernelpick.service.dashboard.rendering import render
from kernelpick.service.dashboard.status import status_of
from kernelpick.service.live import Live
from kernelpick.store import history

Query = Mapping[str, str]
_FRESH_S = 2.0
_MAX_CHANGES = 500
_JUDGING_S = 0.5


class NotFound(InputError):
    pass


def _number(query: Query, name: str, default: int | None = None) -> int:
    if not (text := query.get(name, "")) and default is not None:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InputError(f"{name} must be a whole number, got {show(text)}")
    return int(text)


class Pages:
    """One channel's, for one thread at a time. What needs only the snapshot works while the database is down."""

    def __init__(self, live: Live, guarded: bool, channel: str) -> None:
        self._live, self._guarded, self._channel = live, guarded, channel
        self._indexed: Index | None = None
        self._targets: tuple[ReportedTraffic | None, Index | None, dict[str, Any]] = (None, None, {})
        self._reported = -math.inf, ReportedTraffic([])
        self._endings: dict[int, str] = {}

    @property
    def _index(self) -> Index:
        snapshot = self._live.published(self._channel).snapshot
        if self._indexed is None or self._indexed.snapshot is not snapshot:
            self._indexed = Index(snapshot)
        return self._indexed

    @property
    def _traffic(self) -> ReportedTraffic:
        if time.monotonic() - self._reported[0] > _FRESH_S:
            usages = []
            if self._live.database_up:
                with contextlib.suppress(KernelpickError):
                    usages = self._live.store(self._channel).busiest_usage(overview.MAX_SHAPES)
            self._reported = time.monotonic(), ReportedTraffic(usages)
        return self._reported[1]

    def _render(self, page: str, **context: Any) -> str:
        channels = self._live.channels
        context |= {"channel": self._channel, "channels": list(channels), "up": self._live.database_up}
        digest = channels.get(self._channel, self._live.answers).snapshot.digest
        return render(f"{page}.html", page=page, digest=digest, **context)

    def problem(self, message: str) -> str:
        return self._render("problem", message=message)

    def overview(self, query: Query, base_url: str) -> str:
        (judged, indexed, context), index, traffic = self._targets, self._index, self._traffic
        if indexed is not index or judged is not traffic:
            latest, since = None, None
            if self._live.database_up:
                with contextlib.suppress(KernelpickError):
                    store = self._live.store(self._channel)
                    latest = store.progress()
                    since = store.history()[-1]
            context = {
                "targets": overview.targets(index, traffic),
                "limit": overview.MAX_SHAPES if len(traffic.usages) == overview.MAX_SHAPES else None,
                "latest": latest and (latest, status_of(latest)),
                "since": since,
            }
            self._targets = traffic, index, context
        return self._render("overview", base_url=base_url, **context)

    def families(self, query: Query, base_url: str) -> str:
        asked, index = {name: query.get(name, "").strip() for name in ("target", "op", "q", "only")}, self._index
        found, staleness = index.search(asked["target"], asked["op"], asked["q"].split()[:16]), self._traffic.staleness
        if asked["only"] == "stale":
            found = list(filter(staleness, found))
        last = max(1, -(len(found) // -PAGE))
        number = min(max(_number(query, "page", 1), 1), last)
        return self._render(
            "families", asked=asked, total=len(found), entries=found[(number - 1) * PAGE : number * PAGE],
            number=number, last=last, ops=sorted(index.snapshot.ops), staleness=staleness,
            targets=dict.fromkeys(filter(None, [*index.by_target, asked["target"]])),
        )  # fmt: skip

    def family(self, query: Query, base_url: str) -> str:
        index, target, op = self._index, query.get("target", ""), query.get("op", "")
        try:
            entry = index.find(target, op, json.loads(query.get("family", "")))
        except (ValueError, AttributeError, RecursionError):
            entry = None
        if entry is None:
            raise NotFound(f"the live snapshot has no such family of {show(op)} on {show(target)}. See Families")
        spec, views = index.snapshot.ops.get(op), list[Winners]()
        for promotion in entry.promotions:
            # A shipped promotion gives way to one of the database for the same toolchain.
            toolchain = promotion.subject.toolchain
            if all(differences(toolchain, view.promotion.subject.toolchain) for view in views):
                recorded = self._live.database_up and not entry.imported
                views.append(
                    winners_of(
                        promotion, spec, self._live.store(self._channel).results(promotion.subject) if recorded else []
                    )
                )
        return self._render("family", entry=entry, spec=spec, views=views, stale=self._traffic.staleness(entry))

    def campaigns(self, query: Query, base_url: str) -> str:
        """An ended run is judged once. Those that there is no time for show the store's word until the next visit."""
        store, deadline = self._live.store(self._channel), time.monotonic() + _JUDGING_S
        runs, words = store.campaigns(), dict[int, str]()
        for run in runs:
            if run["id"] in self._endings:
                words[run["id"]] = self._endings[run["id"]]
            elif time.monotonic() < deadline and (progress := store.progress(run["id"])):
                words[run["id"]] = status_of(progress).word
        self._endings = {run["id"]: words[run["id"]] for run in runs if run["finished_at"] and run["id"] in words}
        return self._render("campaigns", runs=runs, words=words)

    def campaign(self, query: Query, base_url: str) -> str:
        store, run = self._live.store(self._channel), _number(query, "id")
        if (progress := store.progress(run)) is None:
            raise NotFound(f"there is no campaign {run}. See Campaigns")
        status, wanted = status_of(progress), _number(query, "family", 0)
        # By default the first; in a running campaign, one that is under way.
        ranked = sorted(progress.families, key=lambda f: (f.id != wanted, status.word == "running" and bool(f.result)))
        search = campaign.search_of(store, progress, ranked[0]) if ranked else None
        return self._render("campaign", progress=progress, status=status, search=search)

    def snapshots(self, query: Query, base_url: str) -> str:
        store = self._live.store(self._channel)
        entries = store.history()
        pairs = list(zip(entries, [None, *entries], strict=False))
        return self._render("snapshots", pairs=pairs[::-1][:PAGE], total=len(entries), overrides=store.overrides())

    def diff(self, query: Query, base_url: str) -> str:
        store = self._live.store(self._channel)
        entries = store.history()
        old, new = (self._snapshot(history.find(entries, query.get(name, "")).digest) for name in ("old", "new"))
        result = diff(old, new, store.trials, store.promotions, most_families=PAGE)
        return self._render("diff", result=result, changes=result.changes[:_MAX_CHANGES], describe=describe)

    def _snapshot(self, digest: str) -> Snapshot:
        live = self._index.snapshot
        if snapshot := live if digest == live.digest else self._live.store(self._channel).snapshot(digest):
            return snapshot
        raise NotFound(f"snapshot {digest[:12]} was pruned, or is lost")

    def which(self, query: Query, base_url: str) -> str:
        index, answer, error = self._index, None, None
        ops = index.snapshot.ops
        asked = {name: query.get(name, "").strip() for name in ("op", "target", "shape", "toolchain")}
        asked["op"] = asked["op"] or "router_projection"
        asked["target"] = asked["target"] or which.example_target(index, asked["op"])
        spec = ops.get(asked["op"])
        # A shape that was left from another op gives way to this one's example.
        last_op, _, last_shape = query.get("was", "").partition(" ")
        is_left_over = last_op != asked["op"] and last_shape == asked["shape"]
        try:
            if spec and (is_left_over or not asked["shape"]):
                asked["shape"] = which.example_shape(index, spec, asked["target"])
            answer = which.explain(index, **asked, base_url=base_url, guarded=self._guarded)
        except InputError as refusal:
            error = str(refusal)
        targets = dict.fromkeys([*index.by_target, "gfx950", "gfx942", *PRODUCTS, "cpu"])
        return self._render(
            "which", asked=asked, spec=spec, ops=sorted(ops), targets=targets, answer=answer, error=error
        )
