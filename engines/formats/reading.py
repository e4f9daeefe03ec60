"""What reading one file gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from kernelpick.core.errors import InputError
from kernelpick.core.snapshot.imported.rows import ImportedRow


class Declined(InputError):
    """The file is sound and of a known kind, but that kind is not imported."""


@dataclass
class Reading:
    """`rejected` has each left-out row's line or key, with the reason. `notes` say what was inferred."""

    path: Path
    op: str
    rows: list[ImportedRow] = field(default_factory=list)
    rejected: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)


def folders(path: Path) -> list[str]:
    """The names of the folders around a file, in lower case, the nearest first."""
    return [part.lower() for part in reversed(path.parent.resolve().parts)]
