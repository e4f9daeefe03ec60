"""Rules: small expressions over shape, config and target, such as `hidden % block_k == 0`.

A rule is parsed against an allow-list and turned into closures. Its text never reaches `eval`.
"""

from __future__ import annotations

import ast
import functools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kernelpick.core.errors import InputError, show
from kernelpick.core.values import spell

MAX_LENGTH = 1000
MAX_DEPTH = 24

Scope = Mapping[str, Any]
_Term = Callable[[Scope], Any]

_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"min": min, "max": max, "cdiv": lambda a, b: -(a // -b)}
_ALLOWED = "whole numbers, strings, names, + - * // %, comparisons, in, and, or, not, min(a, b), max(a, b), cdiv(a, b)"
_log = logging.getLogger("kernelpick")


class _Refused(Exception):
    def __init__(self, node: ast.expr, problem: str) -> None:
        self.node, self.problem = node, problem


class Rule:
    """A parsed rule. One that cannot be worked out (a division by zero, a missing name) does not hold, and is reported.

    `comparisons` has each name that it tests for equality with a constant, beside that constant.
    """

    def __init__(self, text: str, max_length: int = MAX_LENGTH) -> None:
        if not isinstance(text, str) or len(text) > max_length:
            raise InputError(f"a rule must be text of at most {max_length} characters, got {show(text)}")
        try:
            body = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise InputError(f"rule {show(text)} is not an expression. A rule may use: {_ALLOWED}") from None
        self.text = text
        is_conjunction = isinstance(body, ast.BoolOp) and isinstance(body.op, ast.And)
        nodes = body.values if isinstance(body, ast.BoolOp) and is_conjunction else [body]
        try:
            self._clauses = [(node, _build(node, 0)) for node in nodes]
        except _Refused as refused:
            part = show(ast.get_source_segment(text.strip(), refused.node))
            raise InputError(f"rule {show(text)}: {part} {refused.problem}") from None
        self.names = _names(body)
        self.comparisons = list(_comparisons(body))

    def __reduce__(self) -> tuple[Any, ...]:
        return _derived, (self.text,)

    def __repr__(self) -> str:
        return f"Rule({self.text!r})"

    def holds(self, scope: Scope) -> bool:
        return self._first_failure(scope) is None

    def value(self, scope: Scope) -> int:
        """Of a rule that is arithmetic. Raises `KeyError`, `ArithmeticError` or `TypeError` where it has none."""
        return operator.index(functools.reduce(_both, (term for _, term in self._clauses))(scope))

    def may_hold(self, scope: Scope) -> bool:
        """False if a clause fails on the names that `scope` has, whatever the other names turn out to be."""
        return all(
            _derived(ast.unparse(node)).holds(scope) for node, _ in self._clauses if _names(node) <= scope.keys()
        )

    def partition(self, name: str) -> tuple[Rule, Rule]:
        """The clauses that do not mention `name`, and those that do. The rule holds where both hold."""

        def part(mentions: bool) -> Rule:
            clauses = [f"({ast.unparse(node)})" for node, _ in self._clauses if (name in _names(node)) == mentions]
            return _derived(" and ".join(clauses) or "True")

        return part(False), part(True)

    def objection(self, scope: Scope) -> str | None:
        """The first clause that does not hold, with the values it saw; None if the rule holds."""
        node = self._first_failure(scope)
        if node is None:
            return None
        seen = spell({name: scope.get(name) for name in _names(node)}, ", ")
        return f"needs {ast.unparse(node)}" + (f" ({seen})" if seen else "")

    def _first_failure(self, scope: Scope) -> ast.expr | None:
        for node, term in self._clauses:
            try:
                if not term(scope):
                    return node
            except KeyError as error:
                return _reported(node, f"there is no {error.args[0]} on this target; test `arch` or `backend` first")
            except (ArithmeticError, TypeError) as error:
                return _reported(node, str(error))
        return None


@functools.lru_cache(maxsize=1024)
def _reported(node: ast.expr, cause: str) -> ast.expr:
    _log.warning("kernelpick: the rule `%s` cannot be worked out, and counts as false: %s", ast.unparse(node), cause)
    return node


@functools.lru_cache(maxsize=1024)
def parse_rule(text: str) -> Rule:
    return Rule(text)


@functools.lru_cache(maxsize=1024)
def _derived(text: str) -> Rule:
    """A rule made of another's clauses. Spelt out afresh, they may be longer than the limit that they passed."""
    return Rule(text, len(text))


def _names(node: ast.expr) -> frozenset[str]:
    called = {id(call.func) for call in ast.walk(node) if isinstance(call, ast.Call)}
    return frozenset(n.id for n in ast.walk(node) if isinstance(n, ast.Name) and id(n) not in called)


def _comparisons(body: ast.expr) -> Iterator[tuple[str, Any]]:
    for node in (node for node in ast.walk(body) if isinstance(node, ast.Compare)):
        for op, *sides in zip(node.ops, [node.left, *node.comparators], node.comparators, strict=False):
            for one, other in (sides, sides[::-1]) if isinstance(op, ast.Eq | ast.NotEq | ast.In | ast.NotIn) else ():
                # `dtype in 'bf16 fp16'` looks for a piece of text, and is no comparison.
                is_search = isinstance(op, ast.In | ast.NotIn) and not hasattr(other, "elts")
                if isinstance(one, ast.Name) and not is_search:
                    constants = (each for each in getattr(other, "elts", [other]) if isinstance(each, ast.Constant))
                    yield from ((one.id, constant.value) for constant in constants)


def _on_numbers(function: Callable[[int, int], int], left: _Term, right: _Term) -> _Term:
    # `index` refuses strings, so `'a' * 9999999999` cannot fill the memory.
    return lambda scope: function(operator.index(left(scope)), operator.index(right(scope)))


def _both(left: _Term, right: _Term) -> _Term:
    return lambda scope: left(scope) and right(scope)


def _either(left: _Term, right: _Term) -> _Term:
    return lambda scope: left(scope) or right(scope)


def _compare(function: Callable[[Any, Any], bool], left: _Term, right: _Term) -> _Term:
    return lambda scope: function(left(scope), right(scope))


def _build(node: ast.expr, depth: int) -> _Term:
    if depth > MAX_DEPTH:
        raise _Refused(node, f"is nested over {MAX_DEPTH} deep; split it into clauses joined by `and`")

    def build(child: ast.expr) -> _Term:
        return _build(child, depth + 1)

    match node:
        case ast.Constant(value=int() | str() as value):
            return lambda scope: value
        case ast.Name(id=name):
            return operator.itemgetter(name)
        case ast.Tuple(elts=elements) | ast.List(elts=elements):
            items = [build(element) for element in elements]
            return lambda scope: [item(scope) for item in items]
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            inner = build(operand)
            return lambda scope: not inner(scope)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _on_numbers(operator.sub, lambda scope: 0, build(operand))
        case ast.BoolOp(op=op, values=values):
            return functools.reduce(_both if isinstance(op, ast.And) else _either, map(build, values))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            return _on_numbers(_ARITHMETIC[type(op)], build(left), build(right))
        case ast.Call(func=ast.Name(id=name), args=[first, second], keywords=[]) if name in _FUNCTIONS:
            return _on_numbers(_FUNCTIONS[name], build(first), build(second))
        case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _COMPARISONS for op in ops):
            terms = [build(term) for term in (left, *rest)]
            links = (_compare(_COMPARISONS[type(op)], terms[i], terms[i + 1]) for i, op in enumerate(ops))
            return functools.reduce(_both, links)
    raise _Refused(node, f"is not allowed. A rule may use: {_ALLOWED}")
