"""From the rows that count to a snapshot. Only the parts in which a family changed are made again."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from kernelpick.core.errors import InputError
from kernelpick.core.snapshot import places
from kernelpick.core.snapshot.document import (
    FORMAT,
    MAX_BYTES,
    Part,
    Snapshot,
    digest_of,
    read_part,
    shipped,
    write_part,
)
from kernelpick.core.snapshot.imported.compose import compose
from kernelpick.core.snapshot.overrides import Override
from kernelpick.core.snapshot.overriding import overridden_rows, without_forbidden
from kernelpick.core.snapshot.trial import UNSAFE, Trial
from kernelpick.core.snapshot.winners import Promotion, Subject
from kernelpick.core.spec.imported import OPS as IMPORTED_OPS
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import canonical_json
from kernelpick.store import documents, imports, records, standing, tables
from kernelpick.store.documents import Composition, Leaf, Manifest, Shelf
from kernelpick.store.imports import TABLE
from kernelpick.store.members import IMPORTS, MEMBER, OVERRIDES, PROMOTIONS, Member, View


def basis() -> str:
    """Names what the database is laid over. A snapshot on another basis is no start for the next."""
    return shipped().digest


def draft(
    connection: sa.Connection, shelf: Shelf, view: View, base: Manifest | None, changed: Sequence[Member]
) -> Composition:
    """`base` is the snapshot of the same rows but for the `changed` ones. Without it, all is made."""
    return _Composer(connection, view).draft(shelf, base, changed)


def _as_stored(spec: OpSpec) -> Any:
    return json.loads(canonical_json(spec.to_dict()))


@functools.lru_cache(maxsize=1)
def _described(snapshot: Snapshot) -> dict[str, Any]:
    return {name: _as_stored(spec) for name, spec in snapshot.ops.items()}


class _Composer:
    def __init__(self, connection: sa.Connection, view: View) -> None:
        self._connection, self._view = connection, view
        theirs = {spec.name: spec for spec in imports.specs(connection, view)}
        self._ops = shipped().ops | standing.descriptions(connection, view) | theirs
        self._overrides = [override for override, _ in standing.overrides(connection, view)]
        self._shipped = [(places.place_of(p.subject.op, p.subject.family), p) for p in shipped().promotions]
        self._pieces: dict[str, bytes] = {}

    def draft(self, shelf: Shelf, base: Manifest | None, changed: Sequence[Member]) -> Composition:
        own, known = shipped().ops, _described(shipped())
        ops = {name: known[name] if spec is own.get(name) else _as_stored(spec) for name, spec in self._ops.items()}
        ops_hash, dirty = self._add(canonical_json(ops)), self._places_of(changed)
        if base and base.ops != ops_hash:
            before = shelf.described(self._connection, base, {})
            for name in (ops.keys() | before.keys()) - IMPORTED_OPS.keys():
                dirty |= self._places_of_op(name) if ops.get(name) != before.get(name) else set()
        # An uncut document has its overrides in its only leaf.
        leaves = self._leaves("", base.leaves if base and "" not in base.leaves else {}, sorted(dirty))
        roots: Mapping[str, str] = {}
        if "" not in leaves:
            rest = Snapshot((), (), shipped().compiled, overrides=self._overrides).parts()
            archs = {places.arch_of(name) for leaf in leaves.values() for name in leaf.parts}
            empty = dict.fromkeys(archs, write_part(Part((), (), ())))
            roots = self._leaf(0, {**empty, **rest}).parts
        if sum(leaf.length for leaf in leaves.values()) > MAX_BYTES:
            raise InputError(f"the snapshot would be over its limit of {MAX_BYTES >> 20} MiB. Use a second database")
        manifest = Manifest(ops_hash, roots, leaves)
        return Composition(
            digest_of({"format": FORMAT, "ops": ops, "architectures": manifest.parts}), manifest, self._pieces
        )

    def _leaves(self, prefix: str, old: Mapping[str, Leaf], dirty: Sequence[int]) -> dict[str, Leaf]:
        """The same cuts as `places.cut` makes of the whole. `old` and `dirty` are those under the prefix."""
        if old and not dirty:
            return dict(old)
        if old.keys() - {prefix} or self._count(prefix) > places.MAX_PLACES:
            leaves: dict[str, Leaf] = {}
            for half in (f"{prefix}0", f"{prefix}1"):
                under = {name: leaf for name, leaf in old.items() if name.startswith(half)}
                leaves |= self._leaves(half, under, places.within(dirty, half))
            if sum(leaf.places for leaf in leaves.values()) > places.MAX_PLACES:
                return leaves
        promotions = self._promotions(*places.span_of(prefix))
        count = len({places.place_of(p.subject.op, p.subject.family) for p in promotions})
        if prefix:
            parts = Snapshot(self._ops.values(), promotions, prefixes=[prefix]).parts()
            return {prefix: self._leaf(count, {name: part for name, part in parts.items() if "/" in name})}
        whole = Snapshot(self._ops.values(), promotions, shipped().compiled, overrides=self._overrides)
        return {prefix: self._leaf(count, whole.parts())}

    def _count(self, prefix: str) -> int:
        """The places under the prefix, or enough of them to call for a cut."""
        first, last = places.span_of(prefix)
        ours = sa.select(MEMBER.place).where(self._view.holds(PROMOTIONS), MEMBER.place.between(first, last))
        theirs = sa.select(TABLE.place).where(imports.counted(self._view), TABLE.place.between(first, last))
        found = {place for place, _ in self._shipped if first <= place <= last}
        for query in (ours, theirs):
            found.update(self._connection.scalars(query.distinct().limit(places.MAX_PLACES + 1)))
        return len(found)

    def _promotions(self, first: int, last: int) -> list[Promotion]:
        tuned = [*standing.promotions(self._connection, self._view, MEMBER.place.between(first, last)).items()]
        tuned += (("", promotion) for place, promotion in self._shipped if first <= place <= last)
        rows = imports.load(self._connection, self._view, TABLE.place.between(first, last))
        promotions = compose(overridden_rows(rows, self._overrides))[1]
        for uid, each in tuned:
            spec, trials = self._ops.get(each.subject.op), functools.partial(self._trials_behind, uid)
            promotions += without_forbidden(each, spec, self._overrides, trials) if spec else [each]
        return promotions

    def _trials_behind(self, uid: str, subject: Subject) -> list[Trial]:
        """What was known when the promotion was made; for a shipped one, what the view's channels have measured.

        Other trials count only against a candidate, or a forbid would serve winners that are held or another channel's.
        """
        trial = tables.trials.c
        if uid:
            known = trial.created_at <= sa.select(tables.promotions.c.created_at).filter_by(uid=uid).scalar_subquery()
        else:
            run = tables.campaigns.c
            known = trial.campaign_id.in_(sa.select(run.id).where(run.channel.in_(self._view.channels)))
        return records.trials(self._connection, subject, known | trial.status.in_(UNSAFE))

    def _leaf(self, count: int, parts: Mapping[str, Mapping[str, Any]]) -> Leaf:
        texts = {name: canonical_json(part) for name, part in parts.items()}
        for name, text in texts.items():
            read_part(name, json.loads(text))  # What no reader could load must not go live.
        return Leaf(count, sum(map(len, texts.values())), {name: self._add(text) for name, text in texts.items()})

    def _add(self, text: str) -> str:
        hash_, content = documents.pack(text)
        self._pieces[hash_] = content
        return hash_

    def _places_of(self, changed: Iterable[Member]) -> set[int]:
        dirty: set[int] = set()
        for each in changed:
            if each["kind"] == PROMOTIONS:
                dirty.add(each["place"])
            elif each["kind"] == IMPORTS:
                dirty.update(self._connection.scalars(sa.select(TABLE.place).filter_by(import_id=each["row_id"])))
            elif each["kind"] == OVERRIDES:
                query = sa.select(tables.overrides.c.content).filter_by(id=each["row_id"])
                override = Override.from_dict(self._connection.execute(query).scalar_one())
                spec = self._ops.get(override.op)
                is_one = spec and all(field.name in override.family for field in spec.fields if field.kind == "size")
                dirty |= {places.place_of(override.op, override.family)} if is_one else self._places_of_op(override.op)
        return dirty

    def _places_of_op(self, op: str) -> set[int]:
        ours = sa.select(MEMBER.place).filter_by(kind=PROMOTIONS, op=op)
        theirs = sa.select(TABLE.place).where(TABLE.import_id.in_(sa.select(tables.imports.c.id).filter_by(op=op)))
        shipped_places = (place for place, promotion in self._shipped if promotion.subject.op == op)
        return {*self._connection.scalars(sa.union(ours, theirs)), *shipped_places}
