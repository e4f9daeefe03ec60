"""Source hashes: of a function, and of the code and the values that it reaches.

What is reached is numbered in the order of its first use, so its name and its file do not count.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib.util
import inspect
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from kernelpick.kernels.authoring.launch import Kernel
from kernelpick.kernels.authoring.syntax import Syntax, file_at, imported, node_of, syntax_of

# Their versions are in the toolchain, or they do not decide what runs on the device.
_NOT_FOLLOWED = (
    "torch.", "triton.", "numpy.", "kernelpick.core.", "kernelpick.resolver.", "kernelpick.kernels.authoring.",
    "kernelpick.kernels.runtime.", "kernelpick.engines.decorator.",
)  # fmt: skip
_Scope = dict[str, Any]


def source_of(*roots: Any, without: type | tuple[()] = ()) -> tuple[str, bool]:
    """The hash, and whether a Triton kernel was among what `roots` reach. Instances of `without` do not count."""
    walk = _Walk(roots, without=without)
    return walk.digest(), walk.compiles


def kernel_source_of(function: Any, helpers: Sequence[Any]) -> str:
    """The hash of a Triton kernel's function, and of `helpers` that bear on its launch.

    Of its decorators only the innermost counts, and `helpers` count as a set, so that editing a list of configs
    leaves the others' results current.
    """
    return _Walk([function, *sorted({source_of(helper)[0] for helper in helpers if helper})], function).digest()


def _is_followed(module: str | None) -> bool:
    return not f"{module}.".startswith(_NOT_FOLLOWED) and str(module).partition(".")[0] not in sys.stdlib_module_names


def _package_of(item: Any) -> str:
    return str(getattr(item, "__module__", "")).partition(".")[0]


def _constant(item: Any) -> str | None:
    if isinstance(item, enum.Enum):
        return f"{item.name}={_constant(item.value)}"
    if isinstance(item, numbers.Number | str | bytes | range | slice | None) or type(item).__name__ == "dtype":
        return ascii(item) if isinstance(item, str) else str(item)
    return None


def _wrapped(item: Any) -> Any:
    """The function inside a kernel, a cache, a decorator's result or a class's member."""
    if isinstance(item, property):
        return item.fget
    if isinstance(item, functools.cached_property):
        return item.func
    if isinstance(item, staticmethod | classmethod):
        return item.__func__
    own = getattr(item, "__dict__", {})
    return own.get("fn", own.get("__wrapped__"))


class _Walk:
    def __init__(
        self, roots: Sequence[Any], kernel: Any = None, within: tuple[Any, ...] = (), without: type | tuple[()] = ()
    ) -> None:
        self._roots, self._kernel, self._within, self._without = roots, kernel, within, without
        packages = (_package_of(getattr(root, "func", root)) for root in roots)
        self._package = next((name for name in packages if name not in ("", "kernelpick")), "kernelpick")
        self.compiles = False
        # An object's members count once reached code mentions them. What reached code alters, such as a cache, is
        # state: its value depends on what has run, so only its definition counts.
        self._mentioned: set[str] = set()
        self._state: set[str] = set()

    def digest(self) -> str:
        while True:
            mentioned, state = len(self._mentioned), len(self._state)
            self._numbers: dict[int, tuple[int, Any]] = {}
            self._pending: list[Callable[[], str]] = []
            texts = [self._values(self._roots)]
            texts += (describe() for describe in self._pending)
            if len(self._state) > state:
                self._mentioned = set()
            elif len(self._mentioned) == mentioned:
                return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]

    def _is_library(self, package: str, file: str | None = None) -> bool:
        """Of another project, only functions and constants count. Its tables and objects change as it is used."""
        file = file or getattr(sys.modules.get(package), "__file__", None)
        is_installed = self._package == "kernelpick" or "-packages/" in str(file)
        return is_installed and package not in (self._package, "kernelpick")

    def _numbered(self, item: Any, describe: Callable[[], str]) -> str:
        if id(item) not in self._numbers:
            self._numbers[id(item)] = len(self._pending), item
            self._pending.append(describe)
        return f"#{self._numbers[id(item)][0]}"

    # What is in memory

    def _values(self, items: Iterable[Any]) -> str:
        return f"({' '.join(self._value(item) or '?' for item in items)})"

    def _value(self, item: Any) -> str | None:
        """None for another package's object that tells nothing of itself, such as a tensor."""
        kind = type(item)
        if (text := _constant(item)) is not None:
            return text
        if isinstance(item, tuple):
            return self._values([*item, kind] if self._is_open(kind) else item)
        if isinstance(item, list):
            return self._numbered(item, lambda: self._values(item))
        if isinstance(item, set | frozenset):
            return self._numbered(item, lambda: self._values(sorted(item, key=_order)))
        if isinstance(item, dict):
            return self._numbered(item, lambda: self._values(sorted(item.items(), key=lambda pair: _order(pair[0]))))
        if isinstance(item, functools.partial):
            return self._values([item.func, item.args, item.keywords])
        if inspect.ismethod(item):
            return self._values([item.__func__, item.__self__])
        if isinstance(item, FunctionType) and _is_followed(item.__globals__.get("__name__")):
            return self._numbered(item, lambda: self._function(item))
        if self._is_open(item) or kind is SimpleNamespace:
            return self._numbered(item, lambda: self._members(item))
        return item.__name__ if isinstance(item, ModuleType) else self._foreign(item)

    def _is_open(self, item: Any) -> bool:
        """Whether the members of a module, a class or an instance are followed."""
        kind = item if isinstance(item, type) else type(item)
        module = item.__name__ if isinstance(item, ModuleType) else kind.__module__
        return _is_followed(module) and not self._is_library(module.partition(".")[0])

    def _foreign(self, item: Any) -> str | None:
        kind = type(item)
        if isinstance(item, self._without):
            return "left out"
        if kind.__name__ == "constexpr":
            return self._value(item.value)
        if not isinstance(item, type) and (inner := _wrapped(item)) is not None:
            self.compiles |= isinstance(item, Kernel) or kind.__module__.startswith("triton.runtime")
            return self._value(inner)
        if hasattr(kind, "runs"):  # An op that is dispatched to. Its kernels are compiled when it is tuned itself.
            runs = () if item in self._within else sorted(item.runs.items())
            return self._numbered(item, lambda: self._op(item, runs))
        if dataclasses.is_dataclass(kind):
            return self._values(
                (f.name, v) for f in dataclasses.fields(kind) if (v := getattr(item, f.name)) != f.default
            )
        return item.__name__ if isinstance(item, type) or inspect.isroutine(item) else None

    def _op(self, op: Any, runs: Iterable[tuple[str, Any]]) -> str:
        return " ".join([op.name, *(_Walk([run], within=(*self._within, op)).digest() for _, run in runs)])

    def _members(self, item: Any) -> str:
        """Of a module, a class or an instance."""
        kind = item if isinstance(item, type) else type(item)
        # Another package's base class may call any method, as `torch.nn.Module` calls `forward`.
        framed = any(not self._is_open(base) and vars(base).get("__call__") for base in kind.__mro__)
        members = dict(getattr(item, "__dict__", {}))
        if kind is not item:
            slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
            members |= {name: getattr(item, name, None) for name in slots}
            # What a `cached_property` has kept is there only once it was used.
            members = {k: v for k, v in members.items() if not _wrapped(inspect.getattr_static(kind, k, None))}

        def counts(name: str, member: Any) -> bool:
            function = _wrapped(member) or member
            if isinstance(function, FunctionType) and (framed or name.startswith("__")):
                return _is_followed(function.__globals__.get("__name__")) and node_of(function) is not None
            return name in self._mentioned and f".{name}" not in self._state and not name.startswith("__")

        # The methods that are generated from fields have no source.
        fields = [(f.name, f.default, f.default_factory) for f in members.get("__dataclass_fields__", {}).values()]
        fields += [members[name] for name in ("_fields", "_field_defaults") if name in members]
        parents = [base for base in (item.__bases__ if kind is item else [kind]) if self._is_open(base)]
        return self._values(
            [*parents, *fields, *((name, members[name]) for name in sorted(members) if counts(name, members[name]))]
        )

    def _function(self, function: FunctionType) -> str:
        code, cells = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The name is not bound yet.
                cells[name] = cell.cell_contents
        names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False)) | (
            function.__kwdefaults__ or {}
        )
        if (node := node_of(function)) is None:
            return self._bytecode(code, function.__globals__) + self._values([cells, defaults])
        syntax = syntax_of(node, function is self._kernel)
        kept = (value for name, value in defaults.items() if name not in syntax.changes)
        return self._code(syntax, function.__globals__, cells) + self._values(kept)

    def _bytecode(self, code: CodeType, scope: _Scope) -> str:
        constants = (self._bytecode(c, scope) if isinstance(c, CodeType) else c for c in code.co_consts)
        self._mentioned.update(code.co_names)
        return self._values([code.co_code, *constants, *((name, scope.get(name)) for name in code.co_names)])

    def _code(self, syntax: Syntax, scope: _Scope, cells: Mapping[str, Any] | None) -> str:
        """`cells` is None for code of a module that is only read, and whose `scope` holds its name and file alone."""
        outer = {chain[0] for chain in syntax.reads}
        self._state.update(name for name in syntax.changes if name in outer or name[0] == ".")
        self._mentioned.update(syntax.mentions, *(chain[1:] for chain in syntax.reads))
        texts = [syntax.digest]
        for name, *rest in syntax.reads:
            if name in syntax.imports:
                texts.append(self._imported(scope, syntax.imports[name], rest) or ".".join([name, *rest]))
            elif cells is None:
                texts.append(self._defined(scope, name, rest) or ".".join([name, *rest]))
            else:
                texts.append(self._read(scope, cells, name, rest))
        return " ".join(texts)

    def _read(self, scope: _Scope, cells: Mapping[str, Any], name: str, rest: list[str]) -> str:
        item, altered = cells.get(name, scope.get(name)), name in self._state
        reader = scope.get("__name__", "").partition(".")[0]
        in_library = self._is_library(reader, scope.get("__file__"))
        while isinstance(item, ModuleType) and _is_followed(item.__name__) and rest and rest[0] in vars(item):
            scope, cells, (name, *rest) = vars(item), {}, rest
            item, altered = scope[name], name in self._state or f".{name}" in self._state
        if in_library:
            is_plain = isinstance(item, tuple) or _constant(item) or type(item).__name__ == "constexpr"
            is_code = callable(item) and (_package_of(item) == reader or type(item).__module__.startswith("triton."))
            counts = item is not None and not altered and not name.startswith("__") and (is_plain or is_code)
            return ".".join([(counts and self._value(item)) or name, *rest])
        # `tl` is None where there is no Triton, and `__name__` would change with a move.
        is_bare = item is None or name.startswith("__") or (isinstance(item, ModuleType) and bool(rest))
        # `ops.add(x, y)` and `TABLE.add(x)` look alike, but only a container or a name that is bound again is state.
        altered &= (
            not _is_followed(type(item).__module__) and not isinstance(item, ModuleType) and not _is_registry(item)
        )
        text = None if altered else name if is_bare else self._value(item)
        if text is None or (_wrapped(item) and not isinstance(item, ModuleType | type)):
            text = (text or "") + ("" if name in cells else self._assigned(scope, name, item))
        return ".".join([text, *rest])

    def _assigned(self, scope: _Scope, name: str, item: Any) -> str:
        """The statements that made a module's value, as `TABLE = torch.tensor(...)`."""
        texts = []
        for statement in file_at(scope.get("__file__") or "").definitions.get(name, ()):
            if isinstance(statement, ast.ImportFrom):
                module, _, original = _absolute(scope, imported(statement)[name]).rpartition(".")
                theirs = getattr(sys.modules.get(module), "__dict__", {})
                if _is_followed(module) and theirs is not scope and theirs.get(original, self) is item:
                    texts.append(self._assigned(theirs, original, item))
            elif not (isinstance(statement, ast.FunctionDef) and _wrapped(item)):
                texts.append(self._numbered(statement, functools.partial(self._code, syntax_of(statement), scope, {})))
        return "".join(texts)

    # What a function imports when it runs. That is read and never imported: importing AITER may start a build.

    def _imported(self, scope: _Scope, dotted: str, rest: list[str]) -> str | None:
        """Only the importer's own package and its neighbours are read, so what else is installed does not count."""
        parts, importer = [*_absolute(scope, dotted).split("."), *rest], scope.get("__name__", "").split(".")
        whole, path = ".".join(parts), Path(scope.get("__file__") or "")
        if not _is_followed(whole) or self._is_library(importer[0], str(path)):
            return None if parts[0] == "kernelpick" else whole
        folder = Path(*path.parts[: -len(importer) - (path.stem == "__init__")])
        if parts[0] != importer[0] and (importer[0] == "kernelpick" or folder.name.endswith("-packages")):
            return whole
        folders, module = [str(folder)], _Scope()
        for count, part in enumerate(parts):
            name = ".".join(parts[: count + 1])
            loaded = getattr(sys.modules.get(name), "__spec__", None) if parts[0] == importer[0] else None
            if not (spec := loaded or PathFinder.find_spec(part, folders)):
                return self._defined(module, part, parts[count + 1 :]) if module.get("__file__") else whole
            folders = list(spec.submodule_search_locations or ())
            module = {"__name__": name, "__file__": spec.origin if str(spec.origin).endswith(".py") else None}
        return self._statements(module, [file_at(module["__file__"]).tree]) if module["__file__"] else whole

    def _defined(self, module: _Scope, name: str, rest: list[str]) -> str | None:
        statements = file_at(module["__file__"]).definitions.get(name, [])
        if statements and all(isinstance(statement, ast.Import | ast.ImportFrom) for statement in statements):
            return self._imported(module, imported(statements[-1])[name], rest)  # type: ignore[arg-type]
        return ".".join([self._statements(module, statements), *rest]) if statements else None

    def _statements(self, module: _Scope, nodes: Sequence[ast.AST]) -> str:
        return "".join(self._numbered(n, functools.partial(self._code, syntax_of(n), module, None)) for n in nodes)


def _is_registry(item: Any) -> bool:
    """A table of a module's own functions is filled by decorators, at import, and so is no state."""
    entries = list(item.values()) if isinstance(item, dict) else item if isinstance(item, list) else []
    return bool(entries) and all("<" not in getattr(_wrapped(each) or each, "__qualname__", "<") for each in entries)


def _order(key: Any) -> str:
    return "".join(map(_order, key)) if isinstance(key, tuple) else _constant(key) or getattr(key, "__name__", "")


def _absolute(scope: _Scope, dotted: str) -> str:
    name = scope.get("__name__", "")
    package = name if str(scope.get("__file__")).endswith("__init__.py") else name.rpartition(".")[0]
    try:
        return importlib.util.resolve_name(dotted, package)
    except ImportError:
        return dotted.lstrip(".")
