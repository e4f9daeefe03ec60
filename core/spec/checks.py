"""What a Triton kernel's winners were checked against. It is in their variant's name, so every choice shows it."""

from __future__ import annotations

from kernelpick.core.spec.op import OpSpec

AGAINST_REFERENCE = "against_reference"
AGAINST_DEFAULT = "against_default"
# A recorded launch's variants: as the program makes it, with other options, and with other declared tiles too.
STOCK, AGAINST_STOCK, RETILED = "stock", "against_stock", "against_stock.tiles"


def check_of(spec: OpSpec) -> str:
    checks = (AGAINST_DEFAULT, AGAINST_STOCK)
    return next((check for check in checks if check in spec.variants), AGAINST_REFERENCE)
