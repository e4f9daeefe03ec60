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
    return _prepare(dispatch.current(), digest).digest


def _prepare(dispatcher: dispatch.Dispatcher, digest: str | None) -> Snapshot:
    resolver, earlier = dispatcher.resolver(), dispatcher.prepared
    is_begun = earlier and earlier[0].digest == (digest or resolver.staged or resolver.digest)
    snapshot, covered = earlier if earlier and is_begun else (resolver._find(digest), set())
    calls = {key: call for key, call in list(dispatcher.calls.items()) if key not in covered}
    done = set()
    for call in _calls(list(calls.values()), snapshot):
        choice = resolver._lookup(snapshot, call.question(resolver))
        # Sizes reach a kernel as integers that it does not specialise on, or through the strides.
        traits = [(a.stride, a.dtype, a.misalignment) if isinstance(a, Placeholder) else a for a in call.arguments]
        work = (call.op, call.device, Values(call.shape, tokens=0), choice.variant, choice.config, *traits)
        if call.device >= 0 and choice.variant in call.op.replayable and work not in done:
            done.add(work)
            with torch.cuda.device(call.device), compiling_only():
                call.op.runs[choice.variant](choice.config, *map(_without_storage, call.arguments))
    dispatcher.prepared = snapshot, covered | calls.keys()
    return snapshot


def adopt_update(digest: str | None = None) -> bool:
    """Switches every op to the staged snapshot, or to the one of this digest, after preparing what is not yet prepared.

    True if the snapshot changed. Graphs that were captured before go on running the old kernels until recaptured.
    """
    dispatcher = dispatch.current()
    resolver = dispatcher.resolver()
    if (digest or resolver.staged or resolver.digest) == resolver.digest:
        return False
    return resolver._switch(_prepare(dispatcher, digest))


def _calls(calls: list[Call], snapshot: Snapshot) -> Iterator[Call]:
    """Those that were made, and for each of their families one in the range of every winner."""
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
