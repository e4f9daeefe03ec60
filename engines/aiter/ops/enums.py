"""Stands for `module_aiter_core`: AITER's compiled enums, read from its headers. They compare as pybind11's do."""

from __future__ import annotations

import enum
import re
from typing import Any

from kernelpick.engines.aiter.installed import sources

_HEADERS = "".join((sources() / "include" / name).read_text() for name in ("aiter_enum.h", "mx_quant_utils.h"))


class _Bound(enum.Enum):
    def __int__(self) -> int:
        return int(self.value)

    __index__ = __hash__ = __int__

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, int) and self.value == other)


def _found(pattern: str) -> str:
    if not (match := re.search(pattern, re.sub(r"//.*", "", _HEADERS), re.DOTALL)):
        raise ImportError(f"this release of AITER's headers have nothing like {pattern}")
    return match[1]


def _bound(name: str) -> Any:
    members = re.findall(r"(\w+)\s*(?:=\s*(-?\d+))?\s*,", _found(rf"enum class {name} : int\s*{{(.*?)}};"))
    values = {member: int(value or place) for place, (member, value) in enumerate(members)}
    made: Any = _Bound(name, values, module=__name__)  # type: ignore[call-arg]
    made.__doc__ = "Members:"
    return made


ActivationType, QuantType, MlaVersion, MxScaleRoundMode, MxDtype = map(
    _bound, ["ActivationType", "QuantType", "MlaVersion", "MxScaleRoundMode", "MxDtype"]
)
kDefaultMxScaleRoundMode = MxScaleRoundMode[_found(r"kDefaultMxScaleRoundMode = \w+::(\w+)")].value
