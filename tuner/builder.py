"""Compiling candidates in parallel, each in a supervised child on a CPU core."""

from __future__ import annotations

import os
import queue
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from kernelpick.core.errors import KernelpickError
from kernelpick.core.spec import OpSpec
from kernelpick.core.target import Target
from kernelpick.core.trial import Build
from kernelpick.core.values import Candidate, Values
from kernelpick.tuner.process import START_TIMEOUT_S, Child, ChildLost, SetupError

MAX_WORKERS = 64
# Triton keeps every kernel that it has compiled, with the text of each stage.
BUILDS_PER_CHILD = 100


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_WORKERS)


class Builder:
    """Leaves each binary in Triton's disk cache, where the measuring child finds it."""

    def __init__(self, modules: Sequence[str], target: Target, lds_bytes: int, timeout_s: float, workers: int) -> None:
        self.workers = workers
        self._timeout_s = timeout_s
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        self._uses = {Child("compiler", (modules, target, lds_bytes), environment): 0 for _ in range(workers)}
        self._idle: queue.LifoQueue[Child] = queue.LifoQueue()
        for child in self._uses:
            self._idle.put(child)
        self._threads = ThreadPoolExecutor(workers, "kernelpick-build")
        self._unfinished: set[Future[Build]] = set()

    def submit(self, spec: OpSpec, candidate: Candidate, shapes: Sequence[Values]) -> Future[Build]:
        variant = spec.variants[candidate.variant]
        if not variant.compiles:
            done: Future[Build] = Future()
            done.set_result(Build(candidate, variant.source, "ok"))
            return done
        future = self._threads.submit(self._build, spec, candidate, shapes)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def _build(self, spec: OpSpec, candidate: Candidate, shapes: Sequence[Values]) -> Build:
        source = spec.variants[candidate.variant].source
        try:
            build: Build = self._call("build", (spec.name, candidate, shapes), self._timeout_s)
        except ChildLost as lost:
            status = "timeout" if lost.status == "timeout" else "compile_error"
            return Build(candidate, source, status, f"while compiling, {lost.detail}")  # type: ignore[arg-type]
        except SetupError as error:
            # That is not the candidate's doing, and the measuring child can compile for itself.
            return Build(candidate, source, "ok", f"the op's inputs could not be made without values: {error}")
        return build

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls one of the compiling child's methods, and waits."""
        try:
            return self._call(method, arguments, max(self._timeout_s, START_TIMEOUT_S))
        except ChildLost as lost:
            raise KernelpickError(f"the compiler failed: {lost.detail}") from None

    def _call(self, method: str, arguments: Sequence[Any], timeout_s: float) -> Any:
        child = self._idle.get()
        try:
            self._uses[child] += 1
            if self._uses[child] % BUILDS_PER_CHILD == 0:
                child.stop()
            return child.call(method, *arguments, timeout_s=timeout_s)
        finally:
            self._idle.put(child)

    def cancel(self) -> None:
        """Drops the builds that are queued or under way."""
        running = [future for future in list(self._unfinished) if not future.cancel()]
        for child in self._uses:
            child.cancelled.set()
        wait(running)
        for child in self._uses:
            child.cancelled.clear()

    def close(self) -> None:
        self.cancel()
        # A child takes a while to free its memory, so all are stopped at once.
        list(self._threads.map(Child.stop, self._uses))
        self._threads.shutdown()
