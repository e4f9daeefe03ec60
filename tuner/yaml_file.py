"""Reading a YAML file within limits, and without YAML's silent surprises."""

from __future__ import annotations

import re
from typing import Any

import yaml

from kernelpick.core.errors import InputError, show
from kernelpick.tuner.limits import MAX_BYTES, MAX_NODES

MAX_DEPTH = 16


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _marked(f"{show(key.value)} is given twice; keep one", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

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


def read_yaml(data: bytes, origin: str) -> Any:
    if len(data) > MAX_BYTES:
        raise InputError(f"{origin} is over the {MAX_BYTES >> 20} MiB limit; split it")
    try:
        _check_extent(data)
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}" if error.problem_mark else "its end"
        problem = ", ".join(filter(None, (error.context, error.problem)))
        # Quoted, so that a tab or a no-break space shows.
        line = data.decode(errors="replace").splitlines()[error.problem_mark.line :][:1] if error.problem_mark else []
        raise InputError(f"{origin}, {where}: bad YAML: {problem}" + "".join(f", in {show(x)}" for x in line)) from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise InputError(f"{origin} is not YAML text in UTF-8 or UTF-16: {str(error).splitlines()[0]}") from None


def _check_extent(data: bytes) -> None:
    """Counts nodes as aliases would expand them, before anything is built."""
    open_nodes: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    count = 0
    for event in yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            anchored[anchor] = count - before
        count += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_nodes) > MAX_DEPTH or count > MAX_NODES:
            raise _marked(f"over the limit of {MAX_DEPTH} levels or {MAX_NODES} values", event.start_mark)
