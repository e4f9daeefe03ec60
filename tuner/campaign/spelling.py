"""A workload in its op's own spelling. Only the op can tell: `BLOCK_M` and `block_m` may both be parameters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from kernelpick.core.errors import InputError, show
from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.op import OpSpec, find_op
from kernelpick.tuner.campaign.definition import Workload


def respelled(workload: Workload, ops: Mapping[str, OpSpec]) -> Workload:
    """Mends letter case, and numbers and flags in quotes. What matches nothing, or several things, stays as it is."""
    spec = find_op(ops, _match(workload.op, ops))
    fields = {field.name: field for field in spec.shape_fields}
    offered: dict[str, list[Any]] = {}
    for variant in spec.variants.values():
        for name, param in variant.params.items():
            offered.setdefault(name, []).extend(param.values)
    shape, space = _keys(workload.shape, fields), _keys(workload.space, offered)
    mended = {
        "op": spec.name,
        "shape": {name: _value(value, fields[name]) if name in fields else value for name, value in shape.items()},
        "variants": workload.variants and [_match(name, spec.variants) for name in workload.variants],
        "space": {name: [_match(value, offered.get(name, ())) for value in values] for name, values in space.items()},
    }
    return workload.model_copy(update=mended)


def _match(given: Any, valid: Iterable[Any]) -> Any:
    if not isinstance(given, str) or given in valid:
        return given
    alike = {value for value in valid if str(value).lower() == given.strip().lower()}
    return alike.pop() if len(alike) == 1 else given


def _keys(given: Mapping[str, Any], valid: Iterable[str]) -> dict[str, Any]:
    mended: dict[str, Any] = {}
    for key, value in given.items():
        if (name := _match(key, valid)) in mended:
            raise InputError(f"{show(name)} is given twice; keep one")
        mended[name] = value
    return mended


def _value(given: Any, field: Field) -> Any:
    if isinstance(given, list):
        return [_match(item, field.choices) for item in given]
    return _match(field.from_text(given), field.choices) if isinstance(given, str) else given
