"""AITER's compiled enums, read from its headers. They print and compare as pybind11's do."""

import enum
import re
from pathlib import Path

from aiter.jit.core import AITER_CSRC_DIR

HEADERS = "".join(Path(AITER_CSRC_DIR, "include", name).read_text() for name in ("aiter_enum.h", "mx_quant_utils.h"))


class Bound(enum.Enum):
    def __int__(self):
        return self.value

    __index__ = __int__

    def __eq__(self, other):
        return self is other or (isinstance(other, int) and self.value == other)

    def __hash__(self):
        return self.value


def bound(name):
    body = re.search(rf"enum class {name} : int\s*{{(.*?)}};", re.sub(r"//.*", "", HEADERS), re.DOTALL)[1]
    members = re.findall(r"(\w+)\s*(?:=\s*(-?\d+))?\s*,", body)
    made = Bound(name, {member: int(value or place) for place, (member, value) in enumerate(members)}, module=__name__)
    made.__doc__ = "Members:"
    return made


ActivationType, QuantType, MlaVersion, MxScaleRoundMode, MxDtype = map(
    bound, ["ActivationType", "QuantType", "MlaVersion", "MxScaleRoundMode", "MxDtype"]
)
kDefaultMxScaleRoundMode = MxScaleRoundMode[re.search(r"kDefaultMxScaleRoundMode = \w+::(\w+)", HEADERS)[1]].value
