"""Calling AITER with a row that its tables do not hold yet."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kernelpick.core.hardware.target import Target
from kernelpick.engines.aiter.ops import offline
from kernelpick.kernels.authoring.op import Shape
from kernelpick.kernels.shared.aiter import Config, watch_builds

# CK and the assembly launchers check their arguments on the host. HIP's own errors may have spoilt the device.
_REFUSAL = re.compile(r"(?!.*HIP error).*(not support|unsupported)", re.IGNORECASE | re.DOTALL)


@contextlib.contextmanager
def swapped(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def with_row(module: Any, lookup: str, row: Config | None, call: Callable[[], Tensor]) -> Tensor:
    """What an engine's `call` gives if the module's `lookup` finds this row; without one, as it stands."""
    if row is None:
        return call()
    asked = []

    def find(*key: Any, **more: Any) -> dict[str, Any]:
        asked.append(key)
        return dict(row)

    with swapped(module, **{lookup: find}):
        result = call()
    if not asked:
        raise ImportError(f"this release of AITER does not take its rows from {lookup}")
    return result


@contextlib.contextmanager
def logged() -> Iterator[list[str]]:
    """What AITER logs meanwhile, whatever its level."""
    logger, lines = logging.getLogger("aiter"), []
    handler, level = logging.Handler(), logger.level
    handler.emit = lambda record: lines.append(record.getMessage())  # type: ignore[method-assign]
    logger.setLevel(logging.INFO)
    try:
        with swapped(logger, handlers=[handler]):
            yield lines
    finally:
        logger.setLevel(level)


@dataclass(frozen=True)
class Run:
    """A variant, from a function of its name, config and arguments. Only a check copies the result: no engine does.

    `parts` says in how many parts a config sums along K. Each is rounded, and the errors add as a random walk.
    """

    table: str
    launch: Callable[..., Tensor]
    name: str
    parts: Callable[[str, Config], int]

    def __call__(self, config: Config, *arguments: Any) -> None:
        if (result := self.repeatable(config, *arguments)) is not arguments[-1]:
            arguments[-1].copy_(result)

    def repeatable(self, config: Config, *arguments: Any) -> Tensor:
        watch_builds()
        try:
            return self.launch(self.name, config, *arguments)
        except (RuntimeError, ValueError) as error:
            if isinstance(error, ValueError) or _REFUSAL.match(str(error)):
                raise NotImplementedError(str(error)) from None
            raise

    def without_device(self, target: Target) -> None:
        offline.import_aiter(target)

    def assemble(self, config: Config, shape: Shape, target: Target) -> list[str]:
        return offline.assemble(self.table, config, shape, target)

    def slack(self, config: Config, shape: Shape) -> float:
        return float(max(1, self.parts(self.name, config)) ** 0.5)
