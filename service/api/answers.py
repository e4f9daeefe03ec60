"""One snapshot's answers, ready to send."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from kernelpick.core.errors import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.hardware.toolchain import parse_toolchain
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.channels import STABLE
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.spec.op import find_op
from kernelpick.core.usage.counts import is_hit
from kernelpick.core.values import canonical_json
from kernelpick.service.api.usage import Key

MAX_CACHED = 2**14


class Answer(NamedTuple):
    """A choice as JSON, with what is needed to count it."""

    body: bytes
    key: Key
    match: str
    hit: bool


class Answers:
    """The caches go when the snapshot does. They do not refer back to this object, so it goes without a collection."""

    def __init__(self, snapshot: Snapshot, channel: str = STABLE) -> None:
        self.snapshot, self.channel = snapshot, channel
        self.to_query = functools.lru_cache(MAX_CACHED)(functools.partial(_answer_query, snapshot, channel))
        self._document = functools.lru_cache(16)(snapshot.to_json)
        self._lock = threading.Lock()

    def document(self, arch: str | None) -> str:
        # A whole fleet asks just after a publish. One of them does the work.
        with self._lock:
            return self._document(arch)


def answer(snapshot: Snapshot, channel: str, op: str, target: str, toolchain: str, shape: Mapping[str, Any]) -> Answer:
    spec, device, versions = find_op(snapshot.ops, op), parse_target(target), parse_toolchain(toolchain)
    choice = lookup(snapshot, spec, device, shape, versions)
    key = Key.of(op, device, versions, spec.shape(shape), channel)
    return Answer(canonical_json(choice.to_dict()).encode(), key, choice.match, is_hit(choice))


def _answer_query(snapshot: Snapshot, channel: str, op: str, query: bytes) -> Answer:
    named: dict[str, str] = {}
    fields, names = (
        [],
        ("target", "toolchain") if has_channel_field(snapshot, op) else ("target", "toolchain", "channel"),
    )
    for name, text in parse_qsl(query.decode("latin-1"), keep_blank_values=True):
        if name in named:
            raise InputError(f"{name} is given twice; give it once")
        if name in names:
            named[name] = text
        else:
            fields.append((name, text))
    shape = find_op(snapshot.ops, op).from_text(fields)
    return answer(snapshot, channel, op, named.get("target", ""), named.get("toolchain", ""), shape)


def has_channel_field(snapshot: Snapshot, op: str) -> bool:
    """In such an op's URL the word means its field. A batch can still ask another channel."""
    return op in snapshot.ops and any(field.name == "channel" for field in snapshot.ops[op].fields)
