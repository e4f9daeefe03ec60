"""A fleet: its workers, grouped by target and toolchain, and the way to stop them all."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from kernelpick.core.errors import KernelpickError
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.executors.builder import Builder
from kernelpick.tuner.executors.process import Halted, OutOfTime, WorkerLost
from kernelpick.tuner.executors.runner import Runner

T = TypeVar("T")
_log = logging.getLogger("kernelpick")


@dataclass(frozen=True, eq=False)
class Worker:
    """One device, with its share of the cores that compile beside it."""

    name: str
    runner: Runner
    builder: Builder


class Fleet:
    """`workers` are those not yet lost. Their runners and builders give up their work while `halted` is set."""

    def __init__(self, workers: Sequence[Worker], halted: threading.Event | None = None) -> None:
        self.halted = halted or threading.Event()
        self.workers = list(workers)
        for worker in workers[1:]:
            _require_same_ops(workers[0], worker)
        in_graphs = {w.runner.machine.kind for w in workers if w.runner.machine.timing == "graph"}
        for worker in workers:
            if worker.runner.machine.timing != "graph" and worker.runner.machine.kind in in_graphs:
                self.lose(worker, "GPU graphs do not work on it, so its times would not compare with the others'")

    @property
    def machines(self) -> list[Machine]:
        """One for each target and toolchain, with the least memory among its devices."""
        if not self.workers:
            raise WorkerLost("every worker is lost. What was measured is saved; the same command resumes")
        found: dict[object, Machine] = {}
        for machine in (worker.runner.machine for worker in self.workers):
            first = found.setdefault(machine.kind, machine)
            found[machine.kind] = replace(first, memory_bytes=min(first.memory_bytes, machine.memory_bytes))
        return list(found.values())

    def workers_of(self, machine: Machine) -> list[Worker]:
        return [worker for worker in list(self.workers) if worker.runner.machine.kind == machine.kind]

    def lose(self, worker: Worker, why: object) -> None:
        self.workers.remove(worker)
        if self.workers_of(worker.runner.machine):
            _log.warning("going on without %s: %s", worker.name, why)

    def together(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        try:
            return together(jobs, self.halted)
        finally:
            for worker in self.workers:
                worker.builder.cancel()
            self.halted.clear()


def together(jobs: Sequence[Callable[[], T]], halted: threading.Event) -> list[T]:
    """Runs each job on a thread. An error or Ctrl-C sets `halted`, and is raised once all have stopped."""

    def run(job: Callable[[], T]) -> T:
        try:
            return job()
        except BaseException:
            halted.set()
            raise

    with ThreadPoolExecutor(max(1, len(jobs)), "kernelpick-device") as threads:
        try:
            futures = [threads.submit(run, job) for job in jobs]
            errors = [error for future in futures if (error := future.exception())]
        except BaseException:
            halted.set()
            raise
    if errors:
        raise min(errors, key=lambda error: isinstance(error, Halted | OutOfTime))  # The cause, not its effects.
    return [future.result() for future in futures]


def _require_same_ops(first: Worker, other: Worker) -> None:
    ours, theirs = (
        {(op, name, v.source) for op, spec in worker.runner.machine.ops.items() for name, v in spec.variants.items()}
        for worker in (first, other)
    )
    if differing := sorted({op for op, _, _ in ours ^ theirs}):
        raise KernelpickError(
            f"{other.name} and {first.name} have different source for {', '.join(differing)}. "
            "Install the same kernelpick and the same --module files on every node"
        )
