"""The device, as the tuner sees it: candidates go in, trials come out, whatever happens to the child."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kernelpick.core import visibility
from kernelpick.core.errors import InputError, KernelpickError, show
from kernelpick.core.trial import Trial
from kernelpick.core.values import Candidate, Values
from kernelpick.tuner.machine import Machine
from kernelpick.tuner.process import START_TIMEOUT_S, Child, ChildLost, OutOfTime, SetupError

# Loaded kernels are never unloaded, so the child is replaced after this many different candidates.
CANDIDATES_PER_CHILD = 1000
_log = logging.getLogger("kernelpick")


class Runner:
    """`devices` is `cpu`, a GPU's index, or None for the first GPU if there is one."""

    def __init__(self, modules: Sequence[str], devices: str | int | None, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._seen: set[Candidate] = set()
        self._lock_file: int | None = None
        choice = None if devices is None else str(devices).strip().lower()
        if choice not in (None, "cpu") and not (str(choice).isdecimal() and len(str(choice)) < 5):
            raise InputError(f"--devices takes cpu or one GPU's index, as in 0; got {show(devices)}")
        is_hip = choice != "cpu" and visibility.KFD.exists()
        use_gpu = None if choice is None else choice != "cpu"
        environment = visibility.pinned(os.environ, int(str(choice)), is_hip) if use_gpu else None
        for graphs in (True, False):
            # ROCm's libraries start threads on import, and HIP has been reported to fail in forked children.
            self._child = Child("measurer", (modules, use_gpu, graphs), environment, fresh=is_hip)
            began = time.monotonic()
            self._child.start()
            # What replacing the child costs beyond a fork.
            self.restart_s = time.monotonic() - began if is_hip else 0.0
            try:
                self.machine: Machine = self._child.call("describe", timeout_s=START_TIMEOUT_S)
                break
            except (ChildLost, SetupError) as error:
                if not graphs:
                    raise KernelpickError(f"the device does not work: {error}. Run `kernelpick doctor`") from None
                _log.warning("GPU graphs do not work here (%s); timing with events instead", error)
            except BaseException:
                self._child.stop()
                raise
        if choice is None and self.machine.target.backend == "cpu" and (is_hip or Path("/dev/nvidiactl").exists()):
            _log.warning("this machine has a GPU that torch cannot use, so the target is cpu. Run `kernelpick doctor`")

    def close(self) -> None:
        self._child.stop()
        if self._lock_file is not None:
            os.close(self._lock_file)
            self._lock_file = None

    def trial(self, op: str, candidate: Candidate, shape: Values, hopeless_us: float, deadline: float) -> Trial:
        try:
            trial: Trial = self._call("trial", [candidate], deadline, op, candidate, shape, hopeless_us)
        except ChildLost as lost:
            return self._blame(op, shape, lost)
        return trial

    def heat(
        self, op: str, candidates: Sequence[Candidate], shape: Values, rounds: int, deadline: float
    ) -> list[Trial]:
        """A trial for each candidate. When one takes the child down, the others start again without it."""
        failed: list[Trial] = []
        while rest := [c for c in candidates if all(trial.candidate != c for trial in failed)]:
            try:
                return [*self._call("heat", rest, deadline, op, rest, shape, rounds), *failed]
            except ChildLost as lost:
                failed.append(self._blame(op, shape, lost))
        return failed

    def floor(self, op: str, shape: Values, deadline: float) -> tuple[int, float | None]:
        """The weights' bytes and the time to read them. The figure only informs, so a failure is not an error."""
        try:
            result: tuple[int, float | None] = self._call("floor", [], deadline, op, shape)
        except (ChildLost, SetupError, OutOfTime) as error:
            _log.info("no memory floor for %s: %r", op, error)
            return 0, None
        return result

    def _blame(self, op: str, shape: Values, lost: ChildLost) -> Trial:
        if lost.note is None:
            raise SetupError(lost.detail) from None
        machine = self.machine
        source = machine.ops[op].variants[lost.note.variant].source
        return Trial(
            lost.note,
            source,
            shape["tokens"],
            lost.status,
            lost.detail,
            timing=machine.timing,
            cache_policy=machine.cache_policy,
        )

    def _call(self, method: str, candidates: Sequence[Candidate], deadline: float, *arguments: Any) -> Any:
        if len(self._seen) >= CANDIDATES_PER_CHILD:
            self._seen.clear()
            self._child.stop()
        self._seen.update(candidates)
        with self._device_alone(deadline):
            return self._child.call(method, *arguments, timeout_s=self._timeout_s, deadline=deadline)

    @contextlib.contextmanager
    def _device_alone(self, deadline: float) -> Iterator[None]:
        """One measurement at a time on a GPU, among all the campaigns on this machine."""
        if not self.machine.device_id:
            yield
            return
        if self._lock_file is None:
            path = Path(tempfile.gettempdir(), f"kernelpick-{self.machine.device_id}.lock")
            # Another user's file in a shared folder can be opened, but not with O_CREAT.
            self._lock_file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | (0 if path.exists() else os.O_CREAT), 0o644)
        while True:
            try:
                fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise OutOfTime from None
                time.sleep(0.0002)
        try:
            yield
        finally:
            fcntl.flock(self._lock_file, fcntl.LOCK_UN)
