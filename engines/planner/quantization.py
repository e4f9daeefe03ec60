"""How a checkpoint stores its weights, from `quantization_config`."""

from __future__ import annotations

import fnmatch
import re

from kernelpick.core.errors import InputError, show
from kernelpick.engines.planner.config import Config

MXFP4 = "mxfp4"
_EXCLUSIONS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude", "exclude_modules")
_OTHER_TOWER = re.compile(r"vis(ual|ion)|audio|mtp")
_LAYER = re.compile(r"^.*layers\.[0-9*]+\.")
_ONE_LAYER = re.compile(r"layers\\?\.([0-9]{1,9})(?=\\?\.|$)")
_CHOICE = re.compile(r"\((?:\?:)?([^()]*)\)")
_MAX_PATTERN = 300
_MAX_GLOBS = 64
_MAX_EXCLUSIONS = 2000


class Quantization:
    """`method` is None for a checkpoint of plain floats. `strange` has the exclusions that were not understood."""

    def __init__(self, section: Config | None, layers: int) -> None:
        section = section or Config({})
        self.method = _method(section)
        self.block = section.sizes("weight_block_size") or []
        # Hugging Face's own MXFP4 method converts nothing but the experts.
        self._only_experts = section.word("quant_method") == MXFP4
        self._layers = range(layers)
        # Each kind of exclusion, with the layers that it names. None stands for all.
        patterns: dict[str, set[int | None]] = {}
        for pattern in (pattern for name in _EXCLUSIONS for pattern in section.words(name) or ()):
            if not _OTHER_TOWER.search(pattern):
                kind, one = re.sub(r"(?<=\.)[0-9]+(?=\.|$)", "0", pattern), _ONE_LAYER.search(pattern)
                patterns.setdefault(kind, set()).add(int(one[1]) if one else None)
        if len(patterns) > _MAX_EXCLUSIONS:
            raise InputError(f"quantization_config excludes over {_MAX_EXCLUSIONS} kinds of module; use wildcards")
        globs = {pattern: _globs(pattern) for pattern in sorted(patterns)}
        self.strange = [show(pattern) for pattern, some in globs.items() if not some]
        self._plain = [(glob, patterns[pattern]) for pattern, some in globs.items() for glob in some]

    def by_layer(self, *modules: str) -> list[str | None]:
        """The method in each layer for a module that has one of these paths there; None where it stays as floats."""
        if self.method is None or (self._only_experts and ".experts." not in modules[0]):
            return [None for _ in self._layers]
        paths = [f".model.layers.0.{module}." for module in modules]
        plain = {n for glob, layers in self._plain if any(fnmatch.fnmatchcase(p, glob) for p in paths) for n in layers}
        return [None if plain & {None, layer} else self.method for layer in self._layers]


def _method(section: Config) -> str | None:
    if not list(section):
        return None
    overall = section.section("global_quant_config")
    weight = overall and overall.section("weight")
    if MXFP4 in (section.word("format") or "") or (
        weight and (weight.word("dtype"), weight.size("group_size")) == ("fp4", 32)
    ):
        return MXFP4
    return (section.word("quant_algo") or section.word("quant_method") or "quantised")[:40]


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
