"""Recording this process's Triton launches. Whatever goes wrong here, the launch goes ahead as it was made."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelpick.core.errors import LeftAloneError
from kernelpick.core.values import content_hash
from kernelpick.engines.launches import FOLDER, KEEP
from kernelpick.engines.launches.journal import Journal

# Of launches whose sizes are all within a factor of two, this many are told apart. Seeds and steps make many more.
_MAX_ALIKE = 8
_MAX_PER_KERNEL = 1024


@dataclass
class _Seen:
    """A kernel's own slot counts the launches that have none of theirs."""

    name: str
    slot: int
    kernel: Any = None
    why: str | None = None
    slots: dict[str, int] = field(default_factory=dict)
    alike: dict[str, list[int]] = field(default_factory=dict)


class _Recorder:
    def __init__(self, folder: Path, keep: Collection[str]) -> None:
        self._journal, self._keep = Journal(folder), keep
        self._kernels: dict[int, tuple[Any, _Seen | None]] = {}
        self._lock = threading.Lock()

    def before(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], None] | None:
        """Counts a launch. Gives what to call once it has run, if it is to be written down."""
        with self._lock:
            if id(layer) not in self._kernels:
                self._kernels[id(layer)] = layer, self._meet(layer)
            if (seen := self._kernels[id(layer)][1]) is None:
                return None
            slot, entry = seen.slot, None
            with self._guarded(seen):
                slot, entry = self._place(seen, args, kwargs) if seen.kernel else (slot, None)
            self._journal.counts[slot] += 1
        return functools.partial(self._after, seen, slot, entry) if entry else None

    def _meet(self, layer: Any) -> _Seen | None:
        from kernelpick.engines.decorator.definition import layers
        from kernelpick.engines.launches.kernel import TritonKernel

        function = list(layers(layer))[-1]
        if function.__module__.startswith("kernelpick."):
            return None
        seen = _Seen(f"{function.__module__}.{function.__qualname__}", self._journal.new_slot())
        with self._guarded(seen):
            seen.kernel = TritonKernel.around(layer, sys.modules.get(function.__module__))
            seen.name = seen.kernel.dotted
            self._write_kernel(seen)
        return seen

    def _write_kernel(self, seen: _Seen) -> None:
        found = {name: getattr(seen.kernel, name, "") for name in ("module", "attribute", "source")}
        self._journal.write(seen.slot, {"name": seen.name, **found, "left_alone": seen.why})

    @contextlib.contextmanager
    def _guarded(self, seen: _Seen) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - nothing may stop the program.
            why = str(error) if isinstance(error, LeftAloneError) else f"{type(error).__name__}: {error}"
            if seen.why is None:
                seen.why = " ".join(why.split())[:500]
                self._write_kernel(seen)

    def _place(self, seen: _Seen, args: Any, kwargs: dict[str, Any]) -> tuple[int, dict[str, Any] | None]:
        from kernelpick.engines.launches.capture import Capture

        capture = Capture(seen.kernel, args, kwargs)
        key = content_hash(capture.layout())[:24]
        if (slot := seen.slots.get(key)) is None:
            alike = seen.alike.setdefault(content_hash(capture.layout(roughly=True)), [])
            if len(alike) == _MAX_ALIKE or len(seen.slots) == _MAX_PER_KERNEL:
                return alike[-1] if alike else seen.slot, None
        # The first launches are often a warm-up on dummy values, so the contents are taken again at each doubling.
        elif (count := self._journal.counts[slot] + 1) & (count - 1) or not capture.can_read:
            return slot, None
        entry = capture.whole(self._keep, self._journal.save)
        if slot is None:
            slot = seen.slots[key] = self._journal.new_slot()
            alike.append(slot)
        return slot, {"kernel": seen.name, "key": key, **entry}

    def _after(self, seen: _Seen, slot: int, entry: dict[str, Any]) -> None:
        from kernelpick.engines.launches.capture import picked

        with self._lock, self._guarded(seen):
            self._journal.write(slot, entry | picked(seen.kernel))


class _Thread(threading.local):
    is_launching = False


_thread = _Thread()


@functools.cache
def _recorder(pid: int) -> _Recorder:
    """One for each process, so that a fork starts its own."""
    return _Recorder(Path(os.environ[FOLDER]), os.environ.get(KEEP, "").split(","))


def _recording(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def recorded(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        # An autotuner's launch counts once, whatever it tries.
        if _thread.is_launching or kwargs.get("warmup") or FOLDER not in os.environ:
            return run(layer, *args, **kwargs)
        after, _thread.is_launching = None, True
        try:
            with contextlib.suppress(Exception):  # The disk is full, or this process has outlived the recording.
                after = _recorder(os.getpid()).before(layer, args, kwargs)
            result = run(layer, *args, **kwargs)
            if after:
                with contextlib.suppress(OSError):
                    after()
            return result
        finally:
            _thread.is_launching = False

    return recorded


@functools.cache
def start() -> None:
    """From now on, launches are recorded while the variable `FOLDER` is set."""
    from triton.runtime import Autotuner, JITFunction

    from kernelpick.engines.launches.importing import when_imported

    def watch(kind: Any) -> None:
        kind.run = _recording(kind.run)

    watch(Autotuner)
    watch(JITFunction)
    when_imported("triton.runtime.interpreter", lambda module: watch(module.InterpretedFunction))
