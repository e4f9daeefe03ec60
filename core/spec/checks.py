"""What a decorated kernel's winners were checked against. It is in their variant's name, so every choice shows it."""

from __future__ import annotations

from kernelpick.core.spec.op import OpSpec

AGAINST_REFERENCE = "against_reference"
AGAINST_DEFAULT = "against_default"


def check_of(spec: OpSpec) -> str | None:
    """One of the two for a decorated kernel. None for any other op, which always has a reference."""
    return next((check for check in (AGAINST_REFERENCE, AGAINST_DEFAULT) if check in spec.variants), None)
