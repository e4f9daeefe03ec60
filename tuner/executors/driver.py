"""All that the tuner asks of Ray, in values that can cross to the process that is connected."""

from __future__ import annotations

import importlib
import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any

from kernelpick.core.errors import KernelpickError
from kernelpick.tuner.executors.actor import Actor
from kernelpick.tuner.executors.process import WorkerLost

_POLL_S = 0.1


class Driver:
    """Actors and calls are known by numbers. Its methods run on several threads."""

    def __init__(self) -> None:
        self._ray: Any = importlib.import_module("ray")
        self._actor_class = self._ray.remote(Actor)
        self._task = self._ray.remote(num_cpus=0, max_retries=0)(_nothing)
        self._numbers = itertools.count()
        self._actors: dict[int, tuple[Any, Any]] = {}
        self._calls: dict[int, Any] = {}

    def join(self, address: str) -> None:
        try:
            self._ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except self._ray.exceptions.AuthenticationError:
            raise KernelpickError(
                f"the Ray cluster at {address} needs a token, and this one is missing or wrong. "
                "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the cluster's token"
            ) from None
        except Exception as error:  # noqa: BLE001 - the process boundary.
            said, token = str(error.__cause__ or error), os.environ.get("RAY_AUTH_TOKEN", "").strip()
            said = " ".join((said.replace(token, "***") if token else said).split())[:300]
            raise KernelpickError(
                f"cannot join the Ray cluster at {address}: {said}. "
                "Run this on one of its nodes, with the same versions of Ray and Python"
            ) from None

    def leave(self) -> None:
        self._ray.shutdown()

    def nodes(self) -> list[dict[str, Any]]:
        return list(self._ray.nodes())

    def place(self, node: str, use_gpu: bool, cores: int) -> int:
        placement = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        # Room for each build and a measurement, as many again that are being cancelled, and the cancelling.
        options = {"num_cpus": 0, "num_gpus": int(use_gpu), "max_concurrency": 2 * cores + 4}
        actor = self._actor_class.options(**options, scheduling_strategy=placement).remote()
        self._actors[number := next(self._numbers)] = actor, placement
        return number

    def kill(self, actor: int) -> None:
        self._ray.kill(self._actors[actor][0])

    def send(self, actor: int, method: str | None, arguments: Sequence[Any]) -> int:
        """With no method, starts a task on the actor's node that does nothing."""
        handle, placement = self._actors[actor]
        function = getattr(handle, method) if method else self._task.options(scheduling_strategy=placement)
        self._calls[number := next(self._numbers)] = function.remote(*arguments)
        return number

    def poll(self, call: int) -> list[Any]:
        """The call's answer, if it comes within a moment. Raises `WorkerLost` once the actor or its node is gone."""
        errors = self._ray.exceptions
        try:
            return [self._ray.get(self._calls[call], timeout=_POLL_S)]
        except errors.GetTimeoutError:
            return []
        except errors.RayError as error:
            # Ray's messages run to many lines, and may hold a traceback, whose last line says the most.
            if isinstance(error, errors.RayTaskError) or "Traceback" in str(error):
                raise WorkerLost(str(error).strip().splitlines()[-1].strip()[:200]) from None
            raise WorkerLost(f"its actor or node is gone ({type(error).__name__})") from None

    def forget(self, call: int) -> None:
        del self._calls[call]


def _nothing() -> None:
    pass
