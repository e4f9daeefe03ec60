"""Taking a new snapshot into a running engine: compile its kernels ahead, then switch at a chosen moment."""

from __future__ import annotations

from kernelpick.core.snapshot.document import Snapshot
from kernelpick.kernels.runtime import dispatch
from kernelpick.kernels.runtime.warming import compile_ahead


def staged_update() -> str | None:
    """The digest of a snapshot that is waiting for `adopt_update`. It is cheap enough to ask at every step."""
    return dispatch.current().embedding().resolver.staged


def prepare_update(digest: str | None = None) -> str:
    """Compiles what the staged snapshot, or the one of this digest, chooses for the calls seen so far.

    It launches nothing and changes no answer, so another thread may serve meanwhile, but not capture a graph.
    Gives the digest to pass to `adopt_update`.
    """
    return _prepare(dispatch.current(), digest).digest


def _prepare(dispatcher: dispatch.Dispatcher, digest: str | None) -> Snapshot:
    resolver, earlier = dispatcher.embedding().resolver, dispatcher.prepared
    is_begun = earlier and earlier[0].digest == (digest or resolver.staged or resolver.digest)
    snapshot, covered = earlier if earlier and is_begun else (dispatcher.embedding().find(digest), set())
    calls = {key: call for key, call in list(dispatcher.calls.items()) if key not in covered}
    compile_ahead(dispatcher, snapshot, list(calls.values()))
    dispatcher.prepared = snapshot, covered | calls.keys()
    return snapshot


def adopt_update(digest: str | None = None) -> bool:
    """Switches every op to the staged snapshot, or to the one of this digest, after preparing what is not yet prepared.

    True if the snapshot changed. Graphs that were captured before go on running the old kernels until recaptured.
    """
    dispatcher = dispatch.current()
    resolver = dispatcher.embedding().resolver
    if (digest or resolver.staged or resolver.digest) == resolver.digest:
        return False
    return dispatcher.embedding().adopt(_prepare(dispatcher, digest))
