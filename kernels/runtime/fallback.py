"""When a choice will not launch on this toolchain, a default runs in its place."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from kernelpick.core.errors import InputError
from kernelpick.core.values import Candidate
from kernelpick.kernels.runtime.calls import Call

T = TypeVar("T")
_log = logging.getLogger("kernelpick")


class Fallback:
    """Remembers what failed in each family, so that it is neither compiled again nor warned of twice."""

    def __init__(self) -> None:
        self._broken: set[tuple[Any, ...]] = set()
        self._warned: set[tuple[str, Candidate]] = set()

    def attempt(
        self, call: Call, candidates: Iterable[Candidate], action: Callable[[Candidate], T]
    ) -> tuple[Candidate, T]:
        """The first candidate for which `action` does not raise, with its result. If all raise, so does this."""
        family, failures = call.family, dict[Candidate, Exception]()
        for candidate in sorted(dict.fromkeys(candidates), key=lambda candidate: (*family, candidate) in self._broken):
            try:
                result = action(candidate)
            except (torch.OutOfMemoryError, InputError):
                raise  # Neither is the candidate's fault.
            except Exception as error:  # noqa: BLE001 - a compiler or another library may raise anything.
                failures[candidate] = error
                continue
            for failed, cause in failures.items():
                self._broken.add((*family, failed))
                self._warn(call.op.name, failed, cause, candidate)
            return candidate, result
        raise next(iter(failures.values()))

    def _warn(self, op: str, failed: Candidate, error: Exception, instead: Candidate) -> None:
        if (op, failed) not in self._warned:
            self._warned.add((op, failed))
            cause = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1][:200]}"
            message = "kernelpick: %s's %s will not launch here (%s); using %s. Tune this shape here"
            _log.warning(message, op, failed, cause, instead)
