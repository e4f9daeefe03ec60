"""The "which kernel?" form: a lookup, its explanation, and the same request for curl."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from kernelpick.core.errors import InputError, show
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.hardware.toolchain import parse_toolchain
from kernelpick.core.lookup.choice import Choice
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.channels import STABLE
from kernelpick.core.spec.fields import family_of
from kernelpick.core.spec.op import OpSpec, find_op
from kernelpick.core.values import spell
from kernelpick.service.dashboard.index import FamilyEntry, Index
from kernelpick.service.dashboard.rendering import CHANNEL

_MAX_NOTES = 40


@dataclass(frozen=True)
class Explained:
    """`other_sizes` are the notes on the family's winners whose ranges do not hold the size."""

    choice: Choice
    notes: Sequence[str]
    more_notes: int
    other_sizes: Sequence[str]
    curl: str
    family: FamilyEntry | None


def example_target(index: Index, op: str) -> str:
    """The one with the most families of the op."""
    counts = Counter(entry.subject.target.name for entry in index.search("", op, ()))
    return max(counts, key=counts.__getitem__, default="gfx950")


def example_shape(index: Index, spec: OpSpec, target: str) -> str:
    """One that has a winner on the target, or else on another, if there is any."""
    for entry in (entry for place in (target, "") for entry in index.search(place, spec.name, ())):
        for winner in entry.promotions[0].winners:
            return spell({"tokens": winner.low, **entry.subject.family})
    return spell(next(iter(spec.examples), {"tokens": 1}))


def explain(index: Index, op: str, target: str, shape: str, toolchain: str, base_url: str, guarded: bool) -> Explained:
    """It is not counted as usage: looking is no reason to tune."""
    spec, device, versions = find_op(index.snapshot.ops, op), parse_target(target), parse_toolchain(toolchain)
    words = re.sub(r"\s*=\s*", "=", shape).split()
    if strange := [word for word in words if "=" not in word]:
        raise InputError(f"{show(strange[0])} is not name=value; write it as in tokens=8")
    pairs = [word.rstrip(",").partition("=")[::2] for word in words]
    given, notes = spec.from_text(pairs), list[str]()
    choice = lookup(index.snapshot, spec, device, given, versions, notes)
    asked = spec.shape(given)
    elsewhere = tuple(
        f"{winner} on {promotion.subject.target} "
        for promotion in index.snapshot.promotions_of(op, family_of(asked))
        for winner in promotion.winners
        if not winner.low <= asked["tokens"] <= winner.high
    )
    other_sizes = [note for note in dict.fromkeys(notes) if note.startswith(elsewhere)]
    notes = [note for note in dict.fromkeys(notes) if not note.startswith(elsewhere)]
    query = [("target", device.name), *pairs, *([("toolchain", spell(versions, ","))] if versions else [])]
    query += [("channel", CHANNEL.get())] * (CHANNEL.get() != STABLE)
    url = f"{base_url}v1/resolve/{quote(op)}?{urlencode(query, safe=',:=')}"
    token = '-H "Authorization: Bearer $KERNELPICK_TOKEN" ' if guarded else ""
    family = index.find(choice.target, op, family_of(asked))
    curl = f"curl {token}{shlex.quote(url)}"
    return Explained(choice, notes[:_MAX_NOTES], len(notes[_MAX_NOTES:]), other_sizes, curl, family)
