"""Reading a YAML file within limits, and without YAML's silent surprises."""

from __future__ import annotations

import itertools
import re
from typing import Any

import yaml

from kernelpick.core.errors import InputError, show
from kernelpick.core.text import decode
from kernelpick.tuner.campaign.limits import MAX_BYTES, MAX_NODES

MAX_DEPTH = 16
_MAX_EXPANDED = 2 * MAX_BYTES
# A first line of text that is no key, comment or piece of YAML's syntax.
_TITLE = re.compile(r"[^\W_](?:(?!:\s|:$).)*")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        entries, seen = node.value if isinstance(node, yaml.MappingNode) else [], set()
        for key, _ in entries:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _marked(f"{show(key.value)} is given twice; keep one", key.start_mark)
                seen.add(key.value)
        for (_, value), (key, _) in itertools.pairwise(entries):
            if _is_grouped(value, key):
                raise _grouped(value, key)
        return super().construct_mapping(node, deep)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        # `[64,128]` is two numbers. Among commas with spaces, as in `[1, 16,384]`, it may be one.
        # So it may where two would break a rising order, as in `[512,8,192]`.
        pairs = list(itertools.pairwise(node.value if isinstance(node, yaml.SequenceNode) else ()))
        grouped = [pair for pair in pairs if _is_grouped(*pair)]
        if grouped and any(_is_spaced(*pair) for pair in pairs):
            raise _grouped(*grouped[0])
        for (before, _), (left, right) in itertools.pairwise(pairs):
            is_number = _is_grouped(left, right) and re.fullmatch(r"[0-9]{1,9}", str(before.value))
            if is_number and int(before.value) >= int(left.value) < int(right.value):
                raise _grouped(left, right)
        return super().construct_sequence(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        # YAML 1.1 reads 024, as in `[1,024]`, as octal, and 1:30 in base 60.
        text = self.construct_scalar(node)
        if not re.fullmatch(r"[-+]?(0|[1-9][0-9_]{0,40})", text):
            raise _marked(f"{show(text)} is ambiguous; write a plain decimal number, as in 1024", node.start_mark)
        return int(text.replace("_", ""))


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar)  # type: ignore[type-var]


def _marked(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _is_spaced(left: yaml.Node, right: yaml.Node) -> bool:
    return bool(right.start_mark.line == left.end_mark.line and right.start_mark.column > left.end_mark.column + 1)


def _is_grouped(left: yaml.Node, right: yaml.Node) -> bool:
    """Whether the two read as one number with a thousands separator."""
    if not (isinstance(left, yaml.ScalarNode) and isinstance(right, yaml.ScalarNode)):
        return False
    touch = right.start_mark.index == left.end_mark.index + 1
    return touch and bool(re.fullmatch(r"[0-9]{1,3},[0-9]{3}", f"{left.value},{right.value}"))


def _grouped(left: yaml.Node, right: yaml.Node) -> yaml.MarkedYAMLError:
    one, two = f"{left.value}{right.value}", f"{left.value}, {right.value}"
    return _marked(f"'{left.value},{right.value}' is ambiguous; write {one}, or {two}", left.start_mark)


def read_yaml(data: bytes, origin: str) -> Any:
    text = decode(data, origin, MAX_BYTES).replace("\xa0", " ")  # Web pages and chats indent with no-break spaces.
    text = re.sub(r"(?<![ \t])[ \t]+(?=\n|\Z)", "", text)  # YAML refuses a tab even on a blank line.
    try:
        _check_extent(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{origin}, {_describe(error, text.splitlines())}") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise InputError(f"{origin} is not YAML text: {str(error).splitlines()[0]}") from None


def _describe(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    for number, line in enumerate(lines, 1):
        if _TITLE.fullmatch(line) or line.startswith("```"):
            return f"line {number}: bad YAML: {show(line)} is not `key: value`. Put # before a title, or remove it"
        if line.strip() and not line.startswith("#"):
            break
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if not error.problem_mark:
        return f"its end: bad YAML: {problem}"
    for line in lines[error.problem_mark.line :][:1]:
        problem += f", in {show(line)}" + (". Indent with spaces, not tabs" if re.match(r" *\t", line) else "")
    return f"line {error.problem_mark.line + 1}: bad YAML: {problem}"


def _check_extent(text: str) -> None:
    """Counts nodes and characters as aliases would expand them, before anything is built."""
    open_nodes: list[tuple[str | None, int, int]] = []
    anchored: dict[str | None, tuple[int, int]] = {}
    count = length = 0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        nodes, characters = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count, length))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, nodes_before, characters_before = open_nodes.pop()
            anchored[anchor] = count - nodes_before, length - characters_before
        elif isinstance(event, yaml.ScalarEvent):
            nodes, characters = anchored[event.anchor] = 1, len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            nodes, characters = anchored.get(event.anchor, (1, 0))
        count, length = count + nodes, length + characters
        if len(open_nodes) > MAX_DEPTH or count > MAX_NODES:
            raise _marked(f"over the limit of {MAX_DEPTH} levels or {MAX_NODES} values", event.start_mark)
        if length > _MAX_EXPANDED:
            raise _marked(f"its aliases expand to over {_MAX_EXPANDED >> 20} MiB; split it", event.start_mark)
