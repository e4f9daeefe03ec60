"""One device of this machine, and the child that measures on it."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kernelpick.core.errors import KernelpickError
from kernelpick.core.hardware import visibility
from kernelpick.tuner.child.jobs import GpuCountJob, Job, MachineJob, R
from kernelpick.tuner.executors.process import START_TIMEOUT_S, Cancelled, Child, ChildLost, OutOfTime, SetupError

_log = logging.getLogger("kernelpick")


class LocalDevice:
    """Measures on the first GPU that `environment` shows. With `use_gpu` None, on the CPU if there is none."""

    def __init__(
        self, modules: Sequence[str], use_gpu: bool | None, environment: Mapping[str, str] | None, cancelled: Cancelled
    ) -> None:
        self._lock_file: int | None = None
        is_hip = use_gpu is not False and visibility.KFD.exists()
        for graphs in (True, False):
            # ROCm's libraries start threads on import, and HIP has been reported to fail in forked children.
            self._child = Child("measurer", (modules, use_gpu, graphs), environment, fresh=is_hip)
            began = time.monotonic()
            self._child.start(cancelled)
            # What replacing the child costs beyond a fork.
            self.restart_s = time.monotonic() - began if is_hip else 0.0
            try:
                self.machine = self._child.call(MachineJob(), START_TIMEOUT_S, cancelled=cancelled)
                break
            except (ChildLost, SetupError) as error:
                if not graphs:
                    raise KernelpickError(f"the device does not work: {error}. Run `kernelpick doctor`") from None
                _log.warning("GPU graphs do not work here (%s); timing with events instead", error)
            except BaseException:
                self._child.stop()
                raise
        if use_gpu is None and self.machine.target.backend == "cpu" and (is_hip or Path("/dev/nvidiactl").exists()):
            _log.warning("this machine has a GPU that torch cannot use, so the target is cpu. Run `kernelpick doctor`")

    def gpu_count(self) -> int:
        try:
            return self._child.call(GpuCountJob(), START_TIMEOUT_S)
        except ChildLost as lost:
            raise KernelpickError(f"cannot count the GPUs: {lost}. Run `kernelpick doctor`") from None

    def measure(self, job: Job[R], timeout_s: float, deadline: float, cancelled: Cancelled) -> R:
        with self._device_alone(deadline, cancelled):
            return self._child.call(job, timeout_s, deadline, cancelled)

    def renew(self) -> None:
        self._child.stop()

    def close(self) -> None:
        self._child.stop()
        if self._lock_file is not None:
            os.close(self._lock_file)
            self._lock_file = None

    @contextlib.contextmanager
    def _device_alone(self, deadline: float, cancelled: Cancelled) -> Iterator[None]:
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
                if time.monotonic() > deadline or cancelled():
                    raise OutOfTime from None
                time.sleep(0.0002)
        try:
            yield
        finally:
            fcntl.flock(self._lock_file, fcntl.LOCK_UN)
