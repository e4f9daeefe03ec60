"""The folder that an engine's files are exported to, and what earlier exports put there."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from kernelpick.cli.common import write_file
from kernelpick.core.errors import InputError
from kernelpick.core.values import content_hash


class ExportFolder:
    """Exports with the same `identity` succeed one another. Other files, and edited ones, are never removed."""

    def __init__(self, folder: Path, identity: object) -> None:
        self._folder, self._listing = folder, folder / f".kernelpick-{content_hash(identity)[:12]}"

    def earlier(self) -> list[str]:
        """The last export's files that are still as it wrote them."""
        try:
            listed = dict(json.loads(self._listing.read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return []
        found = []
        for name, hash_ in listed.items():
            with contextlib.suppress(OSError, ValueError, TypeError):
                path = self._folder / name
                is_inside = path.parent.resolve().is_relative_to(self._folder.resolve())
                if is_inside and path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == hash_:
                    found.append(name)
        return sorted(found)

    def write(self, files: Mapping[str, str]) -> list[str]:
        """Returns the names of those that it removed."""
        outdated = [name for name in self.earlier() if name not in files]
        for name, text in files.items():
            _make_folder((self._folder / name).parent)
            write_file(self._folder / name, text)
        for path in (self._folder / name for name in outdated):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise InputError(f"cannot remove {path}, which is no longer live: {error.strerror}") from None
        hashes = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}
        write_file(self._listing, json.dumps(hashes))
        return outdated


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError | NotADirectoryError) else error.strerror
        raise InputError(f"cannot make the folder {folder}: {cause}. Name another with -o") from None
