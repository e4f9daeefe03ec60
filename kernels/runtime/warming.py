"""Compiling ahead of the calls: all that a snapshot can serve to the kinds of call seen so far."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from kernelpick.core.errors import InputError
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.spec.fields import family_of
from kernelpick.core.values import Candidate
from kernelpick.kernels.authoring.arguments import expect_size
from kernelpick.kernels.authoring.launch import compiling_only
from kernelpick.kernels.runtime import dispatch
from kernelpick.kernels.runtime.calls import Call

MAX_TOKENS = 2**20


def warm_up(max_tokens: int = 8192) -> None:
    """Compiles every kernel that the calls made so far could be served at 1 to `max_tokens` tokens.

    Run the model first, at one token and at any larger size, since PyTorch gives views of one row other strides.
    It launches nothing and allocates no tensor. Updates are from then on prepared for the same sizes.
    """
    expect_size("max_tokens", max_tokens, MAX_TOKENS)
    dispatcher = dispatch.current()
    if not dispatcher.calls:
        raise InputError(
            "warm_up learns shapes and strides from the ops' calls, and there were none; run the model first"
        )
    dispatcher.warmed_tokens, dispatcher.prepared = max(max_tokens, dispatcher.warmed_tokens), None
    compile_ahead(dispatcher, dispatcher.embedding().snapshot, list(dispatcher.calls.values()))


def compile_ahead(dispatcher: dispatch.Dispatcher, snapshot: Snapshot, calls: Sequence[Call]) -> None:
    """For these calls, and for their kinds at every winner's size or, after `warm_up`, at every size."""
    calls = [call for call in calls if call.op.replayable]
    # At one token, a view's strides say little about its layout at other sizes.
    larger = {call.family for call in calls if call.shape["tokens"] > 1}
    kinds = {call.kind: call for call in calls if call.shape["tokens"] > 1 or call.family not in larger}
    others = (other for call in kinds.values() for other in call.at(_sizes(dispatcher, snapshot, call)))
    for call in itertools.chain(calls, others):
        try:
            _, _, candidates = dispatcher.options(snapshot, call)
        except InputError:  # Nothing supports this size, so no call will have it.
            continue
        dispatcher.fallback.attempt(call, candidates, functools.partial(_compile, call))


def _compile(call: Call, candidate: Candidate) -> None:
    if candidate.variant in call.op.replayable:
        with torch.cuda.device(call.device), compiling_only():
            call.op.runs[candidate.variant](candidate.config, *call.stand_ins())


def _sizes(dispatcher: dispatch.Dispatcher, snapshot: Snapshot, call: Call) -> list[int]:
    family, most = call.op.spec.family(family_of(call.shape)), dispatcher.warmed_tokens
    winners = [winner for promotion in snapshot.promotions_of(call.op.name, family) for winner in promotion.winners]
    if not most:
        return sorted({winner.low for winner in winners})

    @functools.cache
    def served(tokens: int) -> Candidate | None:
        try:
            return dispatcher.options(snapshot, call._replace(shape={**family, "tokens": tokens}))[2][0]
        except InputError:
            return None

    doublings = (2**power + step for power in range(MAX_TOKENS.bit_length()) for step in (0, 1))
    ends = (size for winner in winners for size in (winner.low, winner.high))
    marks = sorted({min(size, most) for size in (*doublings, *ends)})
    edges = {size for low, high in itertools.pairwise(marks) for size in _edges(low, high, served)}
    # Triton specialises on whether an integer is 1, or a multiple of 16.
    return sorted({min(size, most) for edge in {*marks, *edges} for size in (edge, edge + 1, -(edge // -16) * 16)})


def _edges(low: int, high: int, served: Callable[[int], object]) -> list[int]:
    """The sizes on each side of every change of choice that bisection finds."""
    if served(low) == served(high):
        return []
    if high - low == 1:
        return [low, high]
    middle = (low + high) // 2
    return [*_edges(low, middle, served), *_edges(middle, high, served)]
