"""Code as its syntax alone: without comments, docstrings, type hints or layout, and alike under every Python."""

from __future__ import annotations

import ast
import functools
import hashlib
import linecache
import re
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
# The annotations that Triton compiles by.
_TRITON_TYPE = re.compile(r"constexpr|\b(tl|gl|triton)\.|^'\*?[a-z]+[0-9]+'$")


class Syntax:
    """One definition. `digest` has a blank wherever it reads a name from outside, so a move or a renaming keeps it.

    Attributes:
        reads: What fills the blanks: each name, with the attributes that follow it.
        imports: The dotted name behind each name that it imports. A relative one starts with dots.
        mentions: The attributes that it may read, of any object.
        changes: The names, and as `.name` the attributes, whose values it alters when it runs.
    """

    def __init__(self, node: ast.AST, jit_only: bool) -> None:
        self.reads: list[tuple[str, ...]] = []
        self.imports: dict[str, str] = {}
        self.mentions: set[str] = set()
        self.changes: set[str] = set()
        self._root, self._jit_only = node, jit_only
        self.digest = hashlib.sha256(self._text(node, frozenset()).encode()).hexdigest()
        if getattr(node, "name", "") in ("__init__", "__post_init__"):
            self.changes = {name for name in self.changes if name[0] != "."}

    def _text(self, node: Any, local: frozenset[str]) -> str:
        if isinstance(node, list):
            return ",".join(filter(None, (self._text(each, local) for each in node)))
        if not isinstance(node, ast.AST):
            return ascii(node)
        self.changes.update(_changed(node))
        match node:
            case ast.Expr(value=ast.Constant()) | ast.Pass() | ast.expr_context():
                return ""
            case ast.Import() | ast.ImportFrom():
                self.imports |= imported(node)
                return ""
            case ast.JoinedStr(values=values):  # Some releases of Python add empty pieces.
                return f"f({self._text([v for v in values if getattr(v, 'value', None) != ''], local)})"
            case ast.Constant(value=constant):
                self.mentions.update([constant] if isinstance(constant, str) else ())
                return ascii(constant)
            case ast.AnnAssign(annotation=hint, value=ast.expr() as given) if not _is_triton_type(hint):
                return self._text(ast.Assign([node.target], given), local)
            case ast.Name() | ast.Attribute() if (chain := _chain(node)) and chain[0] not in local:
                self.reads.append(chain)
                return "_"
            case ast.Attribute(attr=name):
                self.mentions.add(name)
        inner = local | _bound(node) if isinstance(node, _SCOPES) else local
        fields = []
        for name, value in sorted(ast.iter_fields(node)):
            if name in ("annotation", "returns") and not (value and _is_triton_type(value)):
                continue
            if name == "decorator_list" and self._jit_only:
                value = [each for each in value[-1:] if re.match(r"[\w.]*\bjit\b", ast.unparse(each))]
            # Defaults and decorators are worked out in the scope around a function.
            scope = local if name in ("args", "decorator_list") else inner
            if value is not None and (node, name) != (self._root, "name") and (text := self._text(value, scope)):
                fields.append(f"{name}={text}")
        return f"{type(node).__name__}({' '.join(fields)})"


@functools.lru_cache(maxsize=4096)
def syntax_of(node: ast.AST, jit_only: bool = False) -> Syntax:
    """With `jit_only`, no decorator counts but Triton's own."""
    return Syntax(node, jit_only)


def imported(node: ast.Import | ast.ImportFrom) -> dict[str, str]:
    if isinstance(node, ast.Import):
        return {
            a.asname or a.name.partition(".")[0]: a.name if a.asname else a.name.partition(".")[0] for a in node.names
        }
    origin = "." * node.level + (f"{node.module}." if node.module else "")
    return {alias.asname or alias.name: origin + alias.name for alias in node.names}


def _is_triton_type(hint: ast.expr) -> bool:
    return bool(_TRITON_TYPE.search(ast.unparse(hint)))


def _chain(node: ast.expr) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return (*chain, node.attr) if (chain := _chain(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def _changed(node: ast.AST) -> list[str]:
    match node:
        case ast.Global(names=names) | ast.Nonlocal(names=names):
            return names
        case ast.Attribute(ctx=ast.Store(), attr=name):
            return [f".{name}"]
        case ast.Subscript(ctx=ast.Store() | ast.Del(), value=target):
            pass
        case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _MUTATORS:
            pass
        case _:
            return []
    while isinstance(target, ast.Subscript):
        target = target.value
    return [f".{target.attr}"] if isinstance(target, ast.Attribute) else list(_chain(target))


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*_SCOPES, ast.ClassDef)):
            yield from _in_scope(child)


def _bound(scope: ast.AST) -> set[str]:
    """The names that are the scope's own, but for those that it imports."""
    bound, outer = set(), set()
    for node in _in_scope(scope):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                bound.add(name)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                bound.add(name)
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
                bound.add(name)
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                outer.update(names)
            case ast.Import() | ast.ImportFrom():
                outer.update(imported(node))
    return bound - outer


class File:
    """`definitions` has the top-level statements that bind or alter each name."""

    def __init__(self, text: str) -> None:
        self.tree = ast.parse(text)
        self._functions: dict[tuple[int, str], list[Any]] = defaultdict(list)
        for node in ast.walk(self.tree):
            if isinstance(node, _FUNCTIONS):
                line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                self._functions[line, getattr(node, "name", "<lambda>")].append(node)

    @functools.cached_property
    def definitions(self) -> dict[str, list[ast.stmt]]:
        found = defaultdict(list)
        for statement in self.tree.body:
            alone = ast.Module([statement], [])
            names = _bound(alone).union(*map(_changed, _in_scope(alone)))
            names.update(*(imported(n) for n in _in_scope(alone) if isinstance(n, ast.Import | ast.ImportFrom)))
            for name in names:
                found[name].append(statement)
        return dict(found)

    def function(self, code: CodeType) -> ast.AST | None:
        def share(node: ast.Lambda) -> int:
            start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
            return sum(start <= (at[0] or 0, at[2] or 0) < end for at in code.co_positions())

        # Of a line's lambdas, the innermost that holds the most of the code.
        found = self._functions.get((code.co_firstlineno, code.co_name), [])
        return max(reversed(found), key=share) if len(found) > 1 else next(iter(found), None)


_files: dict[str, tuple[list[str], File]] = {}


def file_at(path: str, scope: dict[str, Any] | None = None) -> File:
    linecache.checkcache(path)
    lines = linecache.getlines(path, scope)
    if path not in _files or _files[path][0] is not lines:
        try:
            _files[path] = lines, File("".join(lines))
        except (SyntaxError, ValueError):
            _files[path] = lines, File("")
    return _files[path][1]


def node_of(function: FunctionType) -> ast.AST | None:
    """None for one that was typed at a prompt or generated, and so is in no file."""
    return file_at(function.__code__.co_filename, function.__globals__).function(function.__code__)
