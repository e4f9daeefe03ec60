"""Rules that are valid, and very likely not what their author meant."""

from __future__ import annotations

from collections.abc import Callable

from kernelpick.core.errors import show
from kernelpick.core.hardware.target import BACKENDS, FACT_NAMES, is_architecture
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.spec.rules import parse_rule
from kernelpick.core.values import Value


def doubts(spec: OpSpec) -> list[str]:
    """Each comparison in the op's rules with a value that the other side never has."""
    facts: dict[str, Callable[[Value], bool]] = dict.fromkeys(FACT_NAMES, lambda value: isinstance(value, int))
    known = facts | {"arch": is_architecture, "backend": BACKENDS.__contains__}
    known |= {field.name: field.may_equal for field in spec.shape_fields}
    rules = [spec.requires, *(default.when for default in spec.defaults)]
    checks = [(text, known) for text in (*rules, *(when for f in spec.fields for _, when in f.per_family))]
    for variant in spec.variants.values():
        own = known | {name: param.may_equal for name, param in variant.params.items()}
        checks += ((t, own) for t in (variant.supports, variant.search, *(p.when for p in variant.params.values())))
    found = (
        f"op {spec.name}, rule {show(text)}: {name} is never {value!r}"
        for text, scope in checks
        for name, value in parse_rule(text).comparisons
        if not scope[name](value)
    )
    return list(dict.fromkeys(found))
