"""The packages that variants need, and whether they are installed.

That differs from machine to machine, so it is kept beside a variant's description and not in it: it reaches the
tuner with the descriptions that a worker sends, and never a snapshot.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
from collections.abc import Mapping
from typing import NamedTuple

from kernelpick.core.spec.op import OpSpec, VariantSpec
from kernelpick.core.spec.rules import parse_rule
from kernelpick.core.values import Value


class Need(NamedTuple):
    module: str
    installed: bool


def is_installed(module: str) -> bool:
    """Imports nothing, not even the parents of a dotted name: importing AITER may start a build."""
    top, *parts = module.split(".")
    try:
        found = importlib.util.find_spec(top)
    except ValueError:  # Put into `sys.modules` by hand, with no spec.
        return True
    for part in parts:
        folders = found and found.submodule_search_locations
        found = importlib.machinery.PathFinder.find_spec(part, list(folders)) if folders else None
    return found is not None


def note_need(variant: VariantSpec, module: str) -> None:
    vars(variant)["_need"] = Need(module, is_installed(module))


def need_of(variant: VariantSpec) -> Need | None:
    """As on the machine that described the variant. None also for a description that was read from a snapshot."""
    return vars(variant).get("_need")


def missing(spec: OpSpec, scope: Mapping[str, Value] | None = None) -> dict[str, str]:
    """The module that each variant lacks. With `scope`, only for those that could be legal on such facts and fields."""
    return {
        name: need.module
        for name, variant in sorted(spec.variants.items())
        if (need := need_of(variant)) and not need.installed and parse_rule(variant.supports).may_hold(scope or {})
    }
