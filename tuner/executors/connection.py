"""Joining a Ray cluster that is already running. Nothing here starts one."""

from __future__ import annotations

import contextlib
import importlib.util
import multiprocessing
import os
import re
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.managers import BaseManager

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.core.lifetime import die_with_parent
from kernelpick.tuner.executors.driver import Driver
from kernelpick.tuner.executors.process import main_hidden

REACH_TIMEOUT_S = 5
JOIN_TIMEOUT_S = 45
_ADDRESS = re.compile(r"([A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:]{2,45}\]):([0-9]{1,5})")


class _Host(BaseManager):
    pass


_Host.register("Driver", Driver)


@contextlib.contextmanager
def connected(address: str) -> Iterator[Driver]:
    """A connection that the caller has already made to this address is used, and left open."""
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[2]) < 65536:
        # The value is not repeated, since a URL may hold a secret.
        raise InputError(
            "--ray takes the HOST:PORT that `ray start --head` prints, as in 10.0.0.5:6379, with no ray://"
        )
    if importlib.util.find_spec("ray") is None:
        raise KernelpickError("--ray needs Ray. Install the extra: pip install 'kernelpick[ray]'")
    host = match[1].strip("[]")
    try:
        socket.create_connection((host, int(match[2])), REACH_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise KernelpickError(
            f"no Ray cluster answers at {address} ({error}). Check the address, or start one with `ray start --head`"
        ) from None
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        if (joined := ray.get_runtime_context().gcs_address) != address:
            raise InputError(f"this process is already connected to Ray at {joined}; name that, not {address}")
        yield Driver()
        return
    # A child joins. Ray shows the whole cluster its driver's command line, where --db may hold a password, and prints
    # events on its stdout. And `ray.init` has no timeout, retries for minutes, and can abort its caller.
    child = _Host(ctx=multiprocessing.get_context("spawn"))
    with main_hidden():
        child.start(_prepare, (host in ("localhost", "127.0.0.1", "::1"),))
    with ThreadPoolExecutor(1) as thread, child:
        driver: Driver = child.Driver()  # type: ignore[attr-defined]
        try:
            thread.submit(driver.join, address).result(JOIN_TIMEOUT_S)
        except (EOFError, OSError):  # A timeout is one.
            raise KernelpickError(
                f"could not join a Ray cluster at {address} within {JOIN_TIMEOUT_S} s. "
                "Check that this is the head's port, and that this machine is one of the cluster's nodes"
            ) from None
        try:
            yield driver
        finally:
            with contextlib.suppress(EOFError, OSError):
                driver.leave()


def _prepare(on_loopback: bool) -> None:
    os.setsid()  # Ctrl-C goes to the parent alone.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    # Under `uv run`, Ray would otherwise upload the working folder to the nodes.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
    if on_loopback:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Or Ray swaps loopback for an outward address.
    die_with_parent()
