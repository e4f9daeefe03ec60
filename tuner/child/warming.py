"""Before its first launch, Triton builds its driver with a C compiler and hashes itself. That takes seconds."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from kernelpick.kernels.authoring.launch import triton


def warm_triton() -> Callable[[], None]:
    """Does both in the background, without touching the device. Gives the function that waits for them."""
    jobs = (lambda: triton.runtime.driver.active.utils, triton.runtime.cache.triton_key)
    threads = [threading.Thread(target=_quietly, args=[job]) for job in jobs]
    for thread in threads:
        thread.start()

    def wait() -> None:
        for thread in threads:
            thread.join()

    return wait


def _quietly(job: Callable[[], object]) -> None:
    with contextlib.suppress(Exception):  # The first launch meets the same error, and reports it.
        job()
