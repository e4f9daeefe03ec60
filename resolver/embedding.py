"""What dispatch and plugins need of a resolver, beyond its lookups: they cache answers and time updates themselves."""

from __future__ import annotations

from collections.abc import Callable

from kernelpick.core.hardware.target import Target
from kernelpick.core.lookup.choice import Choice
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Values
from kernelpick.resolver.client import Resolver
from kernelpick.resolver.tally import Counter, Question

_OWNER = "dispatch"


class Embedding:
    """From now on `resolver` holds each update until it is adopted, and then calls `on_adopt`."""

    def __init__(self, resolver: Resolver, on_adopt: Callable[[], None]) -> None:
        self.resolver = resolver
        resolver._holds, resolver._on_adopt = True, on_adopt
        self.drop_counters()

    @property
    def snapshot(self) -> Snapshot:
        """The one that answers."""
        return self.resolver._snapshot

    def describe(self, spec: OpSpec) -> None:
        """Has the resolver judge an op by this process's code, which may be newer or older than the snapshot's."""
        self.resolver._describe(spec)

    def ask(
        self, snapshot: Snapshot, spec: OpSpec, target: Target, toolchain: Values, shape: Values
    ) -> tuple[Question, Choice]:
        """A lookup, as strict as the resolver's, that is neither cached nor counted."""
        choice = lookup(snapshot, spec, target, shape, toolchain, strict=self.resolver._strict)
        return Question(spec.name, target.name, toolchain, shape), choice

    def counter(self, question: Question, hit: bool) -> Counter:
        """What is added to its `n` is reported, until `drop_counters`."""
        return self.resolver._counter(_OWNER, question, hit)

    def drop_counters(self) -> None:
        self.resolver._retire(_OWNER)

    def find(self, digest: str | None) -> Snapshot:
        """The snapshot that `Resolver.adopt` would switch to."""
        return self.resolver._find(digest)

    def adopt(self, snapshot: Snapshot) -> bool:
        return self.resolver._switch(snapshot)
