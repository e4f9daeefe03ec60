"""Taking a new snapshot into a running engine: compile its kernels ahead, then switch at a chosen moment."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from kernelpick.core.fields import family_of
from kernelpick.core.snapshot import Snapshot
from kernelpick.core.values import Values
from kernelpick.kernels import dispatch
from kernelpick.kernels.dispatch import Call, Placeholder
from kernelpick.kernels.inputs import Inputs
from kernelpick.kernels.launch import compiling_only


def staged_update() -> str | None:
    """The digest of a snapshot that is waiting for `adopt_update`. It is cheap enough to ask at every step."""
    return dispatch.current().resolver().staged


def prepare_update(digest: str | None = None) -> str:
    """Compiles what the staged snapshot, or the one of this digest, chooses for the calls seen so far.

    It launches nothing and changes no answer, so another thread may serve meanwhile, but not capture a graph.
    Gives the digest to pass to `adopt_update`.
    """
    dispatcher = dispatch.current()
    resolver = dispatcher.resolver()
    snapshot, done = resolver._find(digest), set()
    for call in _calls(dispatcher, snapshot):
        choice = resolver._lookup(snapshot, call.question(resolver))
        # Sizes reach a kernel as integers that it does not specialise on, or through the strides.
        traits = [(a.stride, a.dtype, a.misalignment) if isinstance(a, Placeholder) else a for a in call.arguments]
        work = (call.op, call.device, Values(call.shape, tokens=0), choice.variant, choice.config, *traits)
        if call.device >= 0 and choice.variant in call.op.replayable and work not in done:
            done.add(work)
            with torch.cuda.device(call.device), compiling_only():
                call.op.runs[choice.variant](choice.config, *map(_without_storage, call.arguments))
    dispatcher.prepared = snapshot
    return snapshot.digest


def adopt_update(digest: str | None = None) -> bool:
    """Switches every op to the staged snapshot, or to the one of this digest, after preparing it if that was not done.

    True if the snapshot changed. Graphs that were captured before go on running the old kernels until recaptured.
    """
    dispatcher = dispatch.current()
    resolver, snapshot = dispatcher.resolver(), dispatcher.prepared
    if (digest or resolver.staged or resolver.digest) == resolver.digest:
        return False
    if snapshot is None or snapshot.digest != (digest or resolver.staged):
        prepare_update(digest)
        snapshot = dispatcher.prepared
    assert snapshot
    return resolver._switch(snapshot)


def _calls(dispatcher: dispatch.Dispatcher, snapshot: Snapshot) -> Iterator[Call]:
    """Those that were made, and for each of their families one in the range of every winner."""
    calls = [decision.call for decision in list(dispatcher.decisions.values())]
    yield from calls
    for call in {(call.op, call.device, Values(call.shape, tokens=0)): call for call in calls}.values():
        family = call.op.spec.family(family_of(call.shape))
        for tokens in {w.low for promotion in snapshot.promotions_of(call.op.name, family) for w in promotion.winners}:
            shape = Values(family, tokens=tokens)
            if call.device >= 0 and call.op.replayable:
                yield Call.of(call.op, call.device, shape, tuple(call.op.inputs(shape, Inputs("meta")).values()))


def _without_storage(argument: Any) -> Any:
    if not isinstance(argument, Placeholder):
        return argument
    size = argument.dtype.itemsize
    storage = torch.empty(max(argument.storage_bytes // size, 1) + 16, dtype=argument.dtype, device="meta")
    return storage.as_strided(argument.size, argument.stride, argument.misalignment // size)
