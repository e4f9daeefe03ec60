"""The patterns by which a `quantization_config` names modules."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Sequence

from kernelpick.core.errors import InputError, show
from kernelpick.engines.planner.names import OTHER_TOWER, unnumbered

_LAYER = re.compile(r"^.*layers\.[0-9*]+\.")
_ONE_LAYER = re.compile(r"layers\\?\.([0-9]{1,9})(?=\\?\.|$)")
_CHOICE = re.compile(r"\((?:\?:)?([^()]*)\)")
_MAX_PATTERN = 300
_MAX_GLOBS = 64
_MAX_KINDS = 2000


class Patterns:
    """Names, wildcards, and regular expressions after `re:`. `strange` has those that were not understood."""

    def __init__(self, patterns: Iterable[str]) -> None:
        # Each kind of pattern, with the layers that it names. None stands for all.
        kinds: dict[str, set[int | None]] = {}
        for pattern in patterns:
            if not OTHER_TOWER.search(pattern):
                one = _ONE_LAYER.search(pattern)
                kinds.setdefault(unnumbered(pattern), set()).add(int(one[1]) if one else None)
        self.strange: list[str] = []
        self.globs: list[tuple[str, set[int | None]]] = []
        for kind in sorted(kinds):
            self.globs += [(glob, kinds[kind]) for glob in _globs(kind)]
            self.strange += [] if _globs(kind) else [show(kind)]
            check_count(len(self.globs) + len(self.strange))

    def layers(self, paths: Sequence[str]) -> set[int | None]:
        """Those in which one of the paths is named. Each path is that of layer 0, between dots."""
        return {layer for glob, layers in self.globs if fnmatch.filter(paths, glob) for layer in layers}


def check_count(kinds: int) -> None:
    if kinds > _MAX_KINDS:
        raise InputError(f"quantization_config names over {_MAX_KINDS} kinds of module; use wildcards")


def _globs(pattern: str) -> list[str]:
    """A file's regular expression is never run. Its wildcards and alternatives become globs; more gives none."""
    if len(pattern) > _MAX_PATTERN:
        return []
    if not pattern.startswith("re:"):
        return [f"*.{_LAYER.sub('', pattern)}.*"]
    plain = re.sub(r"\.[*+]|\\d[*+]?|\[0-9\][*+]?", "*", pattern[3:].replace(r"\.", "/")).replace("/", ".")
    todo = [f"({plain})"]
    globs: list[str] = []
    for _ in range(4 * _MAX_GLOBS):
        if not todo:
            return globs
        text = todo.pop()
        if choice := _CHOICE.search(text):
            todo += [text[: choice.start()] + option + text[choice.end() :] for option in choice[1].split("|")]
        elif re.fullmatch(r"\^?[\w.*]+\$?", text) and len(globs) < _MAX_GLOBS:
            globs.append(f"*{_LAYER.sub('', text.strip('^$'))}{'.' if text.endswith('$') else '*'}")
        else:
            break
    return []
