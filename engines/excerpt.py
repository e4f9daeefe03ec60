"""Running single functions of an installed engine from its source files, without importing it.

Importing vLLM or AITER takes seconds in each compiling child, and needs compiled extensions and a GPU.
So a function is compiled alone, unchanged, with the definitions that it names.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import dis
import functools
import importlib.util
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelpick.kernels.authoring.op import Op


def package_with(module: str) -> Path | None:
    """The folder of the package that an import would find, if it has this module's file."""
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return None
    folders = map(Path, spec.submodule_search_locations or ()) if spec else ()
    return next((folder for folder in folders if file_of(folder, module).is_file()), None)


def op_if_usable(name: str, root: Path | None, make: Callable[[Path], Op]) -> Op | None:
    """A release that is not understood costs only this op."""
    if root is None:
        return None
    try:
        op = make(root)
        _ = op.spec
    except Exception as error:  # noqa: BLE001 - the engine's code, of a release that may be unknown.
        logging.getLogger("kernelpick").warning("%s is not available, since %s cannot be used: %r", name, root, error)
        return None
    return op


class Excerpt:
    """`given` holds stand-ins by name, which take the place of whatever the package imports under that name."""

    def __init__(self, root: Path, given: Mapping[str, Any]) -> None:
        self._root, self._given = root, given
        self._scopes: dict[str, dict[str, Any]] = {}

    def scope(self, module: str) -> dict[str, Any]:
        """The module's globals, as far as they were needed."""
        if module not in self._scopes:
            self._scopes[module] = {
                "__name__": module,
                "__file__": str(file_of(self._root, module)),
                "__builtins__": vars(builtins) | {"__import__": self._import},
            }
        return self._scopes[module]

    def get(self, module: str, name: str) -> Any:
        if name in self._given:
            return self._given[name]
        self._define(module, name)
        if name not in (scope := self.scope(module)):
            raise ImportError(f"{scope['__file__']} does not define {name}")
        return scope[name]

    def _define(self, module: str, name: str) -> None:
        scope = self.scope(module)
        if name in scope:
            return
        if name in self._given:
            scope[name] = self._given[name]
        elif statement := _definitions(file_of(self._root, module)).get(name):
            # With the file's own name and lines, since Triton reads a kernel's text from there.
            code = compile(ast.Module([statement], []), scope["__file__"], "exec", __future__.annotations.compiler_flag)
            scope[name] = None  # It may name itself.
            try:
                for needed in _globals_read(code):
                    self._define(module, needed)
            finally:
                del scope[name]
            exec(code, scope)

    def _import(self, module: str, scope: Any = None, local: Any = None, names: Sequence[str] = (), up: int = 0) -> Any:
        if up:
            module = importlib.util.resolve_name("." * up + module, _package_of(scope))
        if module.partition(".")[0] != self._root.name:
            return builtins.__import__(module, scope, local, names)
        if not names:
            raise ImportError(f"{scope['__file__']} needs all of {module}")
        return SimpleNamespace(**{name: self.get(module, name) for name in names})


def _package_of(scope: Mapping[str, Any]) -> str:
    module: str = scope["__name__"]
    return module if scope["__file__"].endswith("__init__.py") else module.rpartition(".")[0]


def file_of(root: Path, module: str) -> Path:
    path = root.joinpath(*module.split(".")[1:])
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@functools.cache
def _definitions(file: Path) -> dict[str, ast.stmt]:
    """The top-level statement that binds each name. An import is cut down to that name."""
    found: dict[str, ast.stmt] = {}
    for node in ast.parse(file.read_bytes(), str(file)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found |= {target.id: node for target in targets if isinstance(target, ast.Name)}
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                one = (
                    ast.Import([alias])
                    if isinstance(node, ast.Import)
                    else ast.ImportFrom(node.module, [alias], node.level)
                )
                found[alias.asname or alias.name.partition(".")[0]] = ast.copy_location(one, node)
    return found


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)
