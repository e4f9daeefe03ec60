"""Finding ops: built in, by entry point, or in a module that the user names. Never from data."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelpick.core.errors import InputError
from kernelpick.core.spec.op import ENTRY_POINTS
from kernelpick.core.usage.recordings import is_recording
from kernelpick.kernels import ops
from kernelpick.kernels.authoring.op import Op
from kernelpick.kernels.runtime.references import reference_of


def _builtin_modules() -> list[ModuleType]:
    return [importlib.import_module(f"{ops.__name__}.{found.name}") for found in pkgutil.iter_modules(ops.__path__)]


def builtin_exports() -> dict[str, Any]:
    exports = {name: getattr(module, name) for module in _builtin_modules() for name in module.__all__}
    return exports | {f"{name}_torch": reference_of(each) for name, each in exports.items() if inspect.isfunction(each)}


def builtin_ops() -> dict[str, Op]:
    return {op.name: op for module in _builtin_modules() for op in _ops_in(module)}


def find_ops(modules: Sequence[str] = ()) -> dict[str, Op]:
    """Every op by name. `modules` are import names or paths of Python files, and recordings of their kernels."""
    found = builtin_ops()
    recordings = [Path(name) for name in modules if is_recording(name)]
    modules = [name for name in modules if not is_recording(name)]
    if recordings:  # First, since the reader prepares for the modules' import.
        (reader,) = importlib.metadata.entry_points(group="kernelpick.recordings")
        found |= reader.load()(recordings, modules)
    installed = [entry.module for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)]
    for name in (*installed, *modules):
        module = load_module(name)
        # An installed module may define none, where the package that its op needs is absent.
        if not (defined := _ops_in(module)) and name in modules and not recordings:
            raise InputError(
                f"{name} defines no op; assign a kernelpick.kernels.Op to a name at its top level, "
                "or decorate a function there with kernelpick.engines.tunable"
            )
        for op in defined:
            if found.setdefault(op.name, op) is not op:
                raise InputError(f"{name} defines the op {op.name!r}, which exists already; choose another name")
    return found


def load_module(name: str) -> ModuleType:
    try:
        return _import(name)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's code may raise anything.
        raise InputError(f"cannot load ops from {name}: {type(error).__name__}: {error}") from None


def _ops_in(module: ModuleType) -> list[Op]:
    return [value for value in vars(module).values() if isinstance(value, Op)]


def _import(name: str) -> ModuleType:
    if not name.endswith(".py"):
        return importlib.import_module(name)
    path = Path(name).resolve()
    if (loaded := sys.modules.get(path.stem)) and getattr(loaded, "__file__", None) == str(path):
        return loaded
    spec = importlib.util.spec_from_file_location(f"_kernelpick_{path.stem}" if loaded else path.stem, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # So that it can import its neighbours, as a script can.
    spec.loader.exec_module(module)
    return module
