"""The environment variables that hide GPUs from a process.

On ROCm, `ROCR_VISIBLE_DEVICES` filters first. HIP then indexes into what is left, with `HIP_VISIBLE_DEVICES`
if that is set and with `CUDA_VISIBLE_DEVICES` otherwise.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelpick.core.errors import InputError

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
KFD = Path("/dev/kfd")


def selector(environment: Mapping[str, str], is_hip: bool) -> str:
    """The variable that the runtime indexes with."""
    return HIP if is_hip and HIP in environment else CUDA


def entries(value: str) -> list[str]:
    """A list's entries, up to the first that the runtime would stop at."""
    listed: list[str] = []
    for entry in (part.strip() for part in value.split(",")):
        if entry in listed or not (entry.isdecimal() or entry.upper().startswith(("GPU-", "MIG-"))):
            break
        listed.append(entry)
    return listed


def _within(listed: list[str], count: float) -> list[str]:
    """An index beyond the `count` GPUs that an earlier filter left also ends a list."""
    return list(itertools.takewhile(lambda entry: not entry.isdecimal() or int(entry) < count, listed))


def pinned(environment: Mapping[str, str], index: int, is_hip: bool) -> dict[str, str]:
    """An environment in which the only GPU is the one that `environment` shows at `index`."""
    if index < 0:
        raise InputError(f"there is no GPU {index}: they are numbered from 0")
    entry, filters, left = str(index), [], math.inf
    for name in ([ROCR] if is_hip else []) + [selector(environment, is_hip)]:
        if name in environment:
            filters.append(f"{name}={environment[name]!r}")
            listed = _within(entries(environment[name]), left)
            left = len(listed)
            if index >= left:
                raise InputError(f"there is no GPU {index}: {' with '.join(filters)} leaves {left} visible")
            if name != ROCR:
                entry = listed[index]
    # ROCR's list stays as it is, since HIP's index is into it. torch reads both of the other two, so they agree.
    return {**environment, CUDA: entry, **({HIP: entry} if is_hip else {})}


def pinned_by_ray(
    environment: Mapping[str, str], variable: str, listed: Sequence[str] | None, gpu: str, is_hip: bool
) -> dict[str, str]:
    """An environment in which the only GPU is the one that Ray gave an actor as `gpu`.

    Ray reads and overwrites one `variable`, whose entries were `listed` when the node started. It leaves the others,
    which may overrule or contradict it, and under `RAY_EXPERIMENTAL_NOSET_*` it sets none. So its change is undone.
    """
    before = {name: value for name, value in environment.items() if name != variable}
    if listed is None:
        return pinned(before, int(gpu), is_hip)
    return pinned({**before, variable: ",".join(listed)}, listed.index(gpu), is_hip)
