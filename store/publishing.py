"""Everything that changes a live snapshot: publishing, promoting a channel, overrides and going back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from kernelpick.core.errors import InputError, unknown
from kernelpick.core.snapshot.channels import MAX_CHANNELS, STABLE
from kernelpick.core.snapshot.overrides import Override
from kernelpick.store import composing, documents, history, members, records, review, standing, tables
from kernelpick.store.documents import Composition, Shelf
from kernelpick.store.history import SEE_LIST, Publication
from kernelpick.store.members import MEMBER, OVERRIDES, Member, View
from kernelpick.store.review import Review


class Publisher:
    """For one channel, within one transaction. Whatever changes `stable` reaches the other channels in it too."""

    def __init__(self, connection: sa.Connection, shelf: Shelf, channel: str) -> None:
        self._connection, self._shelf, self._channel = connection, shelf, channel

    def start(self) -> Publication:
        """The live publication. A new channel's is made here."""
        if live := history.latest(self._connection, self._channel):
            return live
        if self._channel == STABLE:
            # Kept, so that its answers can be restored after the package has been upgraded.
            draft = composing.draft(self._connection, self._shelf, View.live(), None, ())
            self._settle(self._enter("shipped", history.SHIPPED, None), draft)
        elif len(history.channels(self._connection)) >= MAX_CHANNELS:
            raise InputError(f"there are {MAX_CHANNELS} channels already, which is the limit. Use one of them")
        else:
            stable = self._of(STABLE).start()
            self._enter("follow", "started from stable", None, digest=stable.digest, basis=stable.basis)
        return self._live()

    # Publishing and promoting

    def pending(self) -> tuple[Composition, list[Member]]:
        """What a publish would make live, and the rows that await it."""
        waiting = members.select(self._connection, members.awaiting(self._channel))
        return self._draft(View.pending(self._channel), waiting), waiting

    def publish(self, reason: str, max_regression: float | None = None) -> str:
        live = self.start()
        draft, waiting = self.pending()
        if max_regression is not None:
            self.review(draft, waiting).require(max_regression)
        # Rows that change no answer join the live publication.
        entry = live.id if draft.digest == live.digest else self._enter("publish", reason, live.id)
        self._connection.execute(tables.memberships.update().where(members.awaiting(self._channel)).values(since=entry))
        self._settle(entry, draft)
        if waiting or entry != live.id:
            self._lead(waiting)
        return draft.digest

    def offered(self, source: str) -> tuple[Composition, list[Member]]:
        """What promoting `source` into this channel would make live, and the rows that it would bring."""
        if source in (STABLE, self._channel):
            raise InputError(f"{self._channel} has all of {source} already. Name another channel to promote")
        history.live(self._connection, source)
        offered = members.select(self._connection, members.published(source))
        return self._draft(View.live(self._channel, source), offered), offered

    def promote(self, source: str, max_regression: float | None) -> Review:
        """Takes what is live in `source`. What awaits a publish in either channel goes on waiting."""
        draft, offered = self.offered(source)
        result = self.review(draft, offered)
        if max_regression is not None:
            result.require(max_regression)
        if draft.digest == result.diff.old and (not offered or self._channel != STABLE):
            return result
        entry, first = (
            self._enter("promote", f"from {source}", self.start().id),
            members.next_sequence(self._connection),
        )
        renewed = [each | {"sequence": first + place} for place, each in enumerate(offered)]
        members.enter(self._connection, self._channel, renewed, since=entry)
        self._settle(entry, draft)
        self._lead(offered, taken_from=source)
        return result

    def review(self, draft: Composition, changed: Sequence[Member]) -> Review:
        return review.review(self._connection, self._shelf, self._live().digest, draft, changed)

    # Overrides

    def override(self, override: Override) -> None:
        """It takes effect at once, and takes nothing else along."""
        sequence = members.next_sequence(self._connection)
        row = records.stamped({"content": override.to_dict(), "sequence": sequence})
        id_ = records.find_or_add(self._connection, tables.overrides, row, "uid")
        new = members.member(OVERRIDES, id_, override.op, override.name, sequence=sequence)
        entry = self._enter("override", str(override), self.start().previous, **self._unchanged())
        members.enter(self._connection, self._channel, [new], since=entry)
        self._recompose(entry, [new])

    def undo(self, kind: str, name: str) -> Override:
        found = standing.overrides(self._connection, View.live(self._channel))
        held = {override.name: (override, row["channel"]) for override, row in found if override.kind == kind}
        if name not in held:
            raise InputError(f"{unknown(kind, name, held)}. `kernelpick {kind} --list` shows them")
        override, owner = held[name]
        if owner != self._channel:
            raise InputError(f"{kind} {name} is of the channel {owner}. Undo it with --channel {owner}")
        own = members.select(self._connection, members.published(owner), MEMBER.kind == OVERRIDES, MEMBER.key == name)
        entry = self._enter("override", f"undid {override}", self._live().previous, **self._unchanged())
        members.close(self._connection, own, entry)
        self._recompose(entry, own)
        return override

    # Going back

    def rollback(self, prefix: str | None) -> tuple[Publication, Publication]:
        """Restores the channel's own winners. Overrides stay, and so does the `stable` under another channel."""
        entries = history.entries(self._connection, self._channel)
        live = entries[-1]
        wanted = history.previous(entries) if prefix is None else history.find(entries, prefix)
        if wanted is None:
            undo = "An override is lifted with --undo. " if live.kind == "override" else ""
            raise InputError(
                f"nothing came before the live snapshot, {live.digest[:12]}, that {self._channel} could go back to. "
                f"{undo}To go to another, give its digest; {SEE_LIST}"
            )
        added, removed = members.difference(self._connection, self._channel, wanted.id)
        is_exact = self._channel == STABLE and all(each["kind"] != OVERRIDES for each in (*added, *removed))
        is_exact = is_exact and documents.is_kept(self._connection, wanted.digest)
        added, removed = ([each for each in side if each["kind"] != OVERRIDES] for side in (added, removed))
        if wanted.digest == live.digest or not (is_exact or added or removed):
            return live, live
        digests = [entry.digest for entry in entries]
        goes_back = wanted in history.lineage(entries) or digests.index(wanted.digest) < digests.index(live.digest)
        # After going back, the next rollback goes further back. After going forward, it undoes that.
        previous, start = wanted.previous if goes_back else live.id, wanted if is_exact else live
        entry = self._enter(
            "rollback", f"in place of {live.digest[:12]}", previous, digest=start.digest, basis=start.basis
        )
        # Unpublished work goes too where it builds on what is withdrawn: a promotion carries ranges over from the one
        # before it, and an import leaves out the rows that were there.
        unsettled = {(each["kind"], each["key"]) for each in (*added, *removed)}
        waiting = members.select(self._connection, members.awaiting(self._channel))
        members.close(self._connection, [*added, *(m for m in waiting if (m["kind"], m["key"]) in unsettled)], entry)
        members.enter(self._connection, self._channel, removed, since=entry)
        (self._lead if is_exact else lambda changed: self._recompose(entry, changed))([*added, *removed])
        return live, self._live()

    # The steps that they share

    def _of(self, channel: str) -> Publisher:
        return Publisher(self._connection, self._shelf, channel)

    def _live(self) -> Publication:
        return history.live(self._connection, self._channel)

    def _unchanged(self) -> dict[str, str]:
        live = self._live()
        return {"digest": live.digest, "basis": live.basis}

    def _draft(self, view: View, changed: Sequence[Member]) -> Composition:
        live = history.latest(self._connection, self._channel) or history.live(self._connection, STABLE)
        base = documents.manifest(self._connection, live.digest) if live.basis == composing.basis() else None
        return composing.draft(self._connection, self._shelf, view, base, changed)

    def _enter(self, kind: str, reason: str, previous: int | None, **more: Any) -> int:
        row = {
            "channel": self._channel,
            "kind": kind,
            "reason": reason,
            "previous": previous,
            "digest": "",
            "basis": "",
        }
        insert = tables.publications.insert().values(row | more).returning(tables.publications.c.id)
        return int(self._connection.execute(insert).scalar_one())

    def _settle(self, entry: int, draft: Composition) -> None:
        documents.keep(self._connection, draft)
        change = tables.publications.update().filter_by(id=entry)
        self._connection.execute(change.values(digest=draft.digest, basis=composing.basis()))

    def _recompose(self, entry: int, changed: Sequence[Member]) -> None:
        """`entry` still names the snapshot from before the change."""
        self._settle(entry, self._draft(View.live(self._channel), changed))
        self._lead(changed)

    def _lead(self, changed: Sequence[Member], taken_from: str | None = None) -> None:
        if self._channel == STABLE:
            for channel in history.channels(self._connection).keys() - {STABLE}:
                self._of(channel)._follow(changed, taken_from)

    def _follow(self, changed: Sequence[Member], taken_from: str | None) -> None:
        live, stable = self._live(), history.live(self._connection, STABLE)
        own = members.select(self._connection, members.published(self._channel))
        # What stable has taken is the channel's own no longer, or it would hide what stable gets later.
        moved = {(each["kind"], each["row_id"]) for each in changed} if taken_from else set()
        taken = [each for each in own if (each["kind"], each["row_id"]) in moved]
        reason = f"stable took {taken_from}" if taken_from else f"stable's {stable.kind}: {stable.reason}"
        if len(taken) == len(own):
            if taken or stable.digest != live.digest:
                entry = self._enter("follow", reason, None, digest=stable.digest, basis=stable.basis)
                members.close(self._connection, taken, entry)
            return
        entry = self._enter("follow", reason, live.previous, **self._unchanged())
        members.close(self._connection, taken, entry)
        self._settle(entry, self._draft(View.live(self._channel), changed))
