"""Joining a Ray cluster that is already running. Nothing here starts one."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from unittest import mock

from kernelpick.core.errors import InputError, KernelpickError

REACH_TIMEOUT_S = 5
JOIN_TIMEOUT_S = 45
_REFUSED = 77
_log = logging.getLogger("kernelpick")
_ADDRESS = re.compile(r"([A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:]{2,45}\]):([0-9]{1,5})")


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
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
    # Under `uv run`, Ray would otherwise upload the working folder to the nodes.
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    if host in ("localhost", "127.0.0.1", "::1"):
        settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Or Ray swaps loopback for an outward address.
    with mock.patch.dict(os.environ, settings):
        import ray

        if is_theirs := ray.is_initialized():
            if (joined := ray.get_runtime_context().gcs_address) != address:
                raise InputError(f"this process is already connected to Ray at {joined}; name that, not {address}")
        else:
            _rehearse(address)
            try:
                _join(address)
            except (ConnectionError, RuntimeError) as error:
                raise KernelpickError(f"cannot join the Ray cluster at {address}: {_summary(str(error))}") from None
    if is_theirs:
        yield
        return
    # Ray prints the cluster's events, such as a node's death, on stdout, where `--json` allows one document.
    with mock.patch(
        "ray._private.worker.print_to_stdstream", lambda data, *_, **__: _log.info("Ray: %s", data["lines"])
    ):
        try:
            yield
        finally:
            ray.shutdown()


def _join(address: str) -> None:
    import ray

    # Ray would show the whole cluster this command line, where --db may hold a password.
    with mock.patch("ray._private.utils.get_entrypoint_name", return_value="kernelpick tune"):
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)


def _rehearse(address: str) -> None:
    """Joins once in another process: `ray.init` has no timeout, retries for minutes, and can abort its caller."""
    try:
        done = subprocess.run(
            [sys.executable, "-m", __name__, address], capture_output=True, text=True, timeout=JOIN_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise KernelpickError(
            f"could not join a Ray cluster at {address} within {JOIN_TIMEOUT_S} s. "
            "Check that this is the head's port, and that this machine is one of the cluster's nodes"
        ) from None
    if done.returncode == _REFUSED:
        raise KernelpickError(
            f"the Ray cluster at {address} needs a token, and this one is missing or wrong. "
            "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the cluster's token"
        )
    if done.returncode:
        raise KernelpickError(
            f"cannot join the Ray cluster at {address}: {_summary(done.stdout or done.stderr)}. "
            "Run this on one of its nodes, with the same versions of Ray and Python"
        )


def _summary(said: str) -> str:
    token = os.environ.get("RAY_AUTH_TOKEN", "").strip()
    return " ".join((said.replace(token, "***") if token else said).split())[:300]


def _main(address: str) -> int:
    import ray

    try:
        _join(address)
    except ray.exceptions.AuthenticationError:
        return _REFUSED
    except Exception as error:  # noqa: BLE001 - the process boundary.
        print(error.__cause__ or error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1]))
