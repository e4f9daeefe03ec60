"""The part of a lookup that follows an operator's overrides."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kernelpick.core.hardware.target import Target
from kernelpick.core.lookup.choice import Choice
from kernelpick.core.snapshot.overrides import Override
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Candidate, Values

# Says why a candidate may not be served; None if it may.
Bar = Callable[[Candidate], str | None]


def ban_on(candidate: Candidate, overrides: Sequence[Override]) -> str | None:
    return next((f"is forbidden ({each.name}: {each.reason})" for each in overrides if each.bans(candidate)), None)


def forced(
    choice: Choice, overrides: Sequence[Override], spec: OpSpec, shape: Values, target: Target, bar: Bar
) -> Choice:
    """`choice` is what answers without a force. Its evidence is kept only if it is of the forced candidate."""
    for force in overrides:
        if force.kind == "force" and not _objection(force, choice, spec, shape, target, bar):
            reason = f"forced ({force.name}: {force.reason})"
            if (
                _is_of(choice, force)
                and not choice.stale
                and (choice.latency_us if not spec.tunes else choice.match in ("exact", "range"))
            ):
                return replace(choice, reason=f"{reason}; it is also {choice.reason}")
            return replace(
                choice,
                target=force.target.name,
                variant=force.candidate.variant,
                config=force.candidate.config,
                match="exact" if force.low == force.high else "range",
                evidence="none",
                stale=False,
                latency_us=None,
                reason=f"{reason}; it is not this shape's measured winner",
            )
    return choice


def notes(
    choice: Choice, overrides: Sequence[Override], spec: OpSpec, shape: Values, target: Target, bar: Bar
) -> Iterator[str]:
    answered = False
    for each in overrides:
        if each.kind == "forbid":
            yield str(each)
        elif objection := _objection(each, choice, spec, shape, target, bar):
            yield f"{each}; it does not apply, since it {objection}"
        elif answered:
            yield f"{each}; a later force comes first"
        else:
            answered = True
            if not _is_of(choice, each):
                yield f"{Candidate(choice.variant, Values(choice.config))} gives way to {each}"


def _is_of(choice: Choice, force: Override) -> bool:
    return (choice.variant, choice.config) == (force.candidate.variant, force.candidate.config)


def _objection(force: Override, choice: Choice, spec: OpSpec, shape: Values, target: Target, bar: Bar) -> str | None:
    if not spec.tunes:  # Its entries were rewritten, and the engine's rule says where they answer.
        return None if _is_of(choice, force) else f"is in no entry that answers tokens={shape['tokens']}"
    if not force.low <= max(shape["tokens"], 1) <= force.high:
        return f"does not cover tokens={shape['tokens']}"
    return bar(force.candidate) or spec.objection(force.candidate, shape, target)
