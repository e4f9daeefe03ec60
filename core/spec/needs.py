"""Whether the module that a variant needs is installed."""

from __future__ import annotations

import importlib.machinery
import importlib.util

# A variant that needs this has its kernels compiled by `screen`, as Triton's are.
FLYDSL = "flydsl"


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
