"""The vLLM plugin. vLLM calls `register` in each of its processes, and an exception there would stop the engine.

With `KERNELPICK_SOURCE` it gives vLLM that source's MoE files. With `KERNELPICK_APPLY` it takes layers, and gives
AITER its tuned rows.
"""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from kernelpick.core.errors import InputError, unknown
from kernelpick.core.spec.needs import is_installed
from kernelpick.engines.vllm.releases import RELEASES

if TYPE_CHECKING:
    from kernelpick.core.snapshot.document import Snapshot

KINDS = ("experts", "router", "linear", "head", "gdn", "kernels", "aiter")
TIMEOUT_S = 5.0
# The first process leaves its snapshot's digest here for those that it starts, or says that it has warned already.
_CHOSEN, _NONE = "KERNELPICK_VLLM_SNAPSHOT", "none"
_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
# Under vLLM's logger, since that alone has a handler in the engine.
_log = logging.getLogger("vllm.kernelpick")


def register() -> None:
    """Does nothing unless one of the two variables is set. After any failure vLLM goes on as it would have."""
    source, apply = (os.environ.get(f"KERNELPICK_{name}", "").strip() for name in ("SOURCE", "APPLY"))
    snapshot = functools.cache(_snapshot)
    if apply and apply.lower() != "none" and not _take_layers(apply, snapshot):
        return
    # AITER's tables do not depend on vLLM's release.
    if {"all", "aiter"} & {word.strip() for word in apply.lower().split(",")} and is_installed("aiter"):
        _give_aiter_rows(snapshot)
    if source:
        try:
            from kernelpick.engines.vllm.triton_moe.start_up import provide_files

            provide_files(snapshot, _log)
        except Exception as error:  # noqa: BLE001 - nothing may stop the engine.
            _log.warning("kernelpick: vLLM keeps its own MoE configs, after %s: %s", type(error).__name__, error)


def _take_layers(apply: str, get_snapshot: Callable[[], Snapshot]) -> bool:
    """False if there is no snapshot to be had, which has then been said."""
    chosen, is_fetching = os.environ.get(_CHOSEN), False
    if chosen == _NONE:
        return False
    try:
        kinds = _kinds(apply)
        _require_known_release()
        from kernelpick.engines.vllm.hooks import install

        worker, is_fetching = install(kinds), True
        worker.snapshot = get_snapshot()
    except Exception as error:  # noqa: BLE001 - nothing may stop the engine.
        _log.warning("kernelpick: vLLM keeps all its layers, after %s: %s", type(error).__name__, error)
        os.environ[_CHOSEN] = chosen or _NONE
        return not is_fetching
    os.environ[_CHOSEN] = worker.snapshot.digest
    prefixes = {*os.environ.get(_RAY_PREFIXES, "").split(","), "KERNELPICK_"} - {""}
    os.environ[_RAY_PREFIXES] = ",".join(sorted(prefixes))
    return True


def _give_aiter_rows(get_snapshot: Callable[[], Snapshot]) -> None:
    try:
        from kernelpick.engines.aiter.start_up import provide_tables

        provide_tables(get_snapshot(), _log)
    except Exception as error:  # noqa: BLE001 - nothing may stop the engine.
        _log.warning("kernelpick: AITER keeps its own tables, after %s: %s", type(error).__name__, error)


def _kinds(apply: str) -> set[str]:
    kinds = {word.strip().lower() for word in apply.split(",")} - {""}
    if strange := sorted(kinds - {"all", *KINDS}):
        raise InputError(f"KERNELPICK_APPLY: {unknown('kind of layer', strange[0], ['all', *KINDS])}")
    return set(KINDS) if "all" in kinds else kinds


def _require_known_release() -> None:
    import vllm

    if not vllm.__version__.startswith(tuple(f"{release}." for release in RELEASES)):
        raise InputError(f"vLLM {vllm.__version__} is not a release that the plugin knows: {' or '.join(RELEASES)}")


def _snapshot() -> Snapshot:
    from kernelpick.core.settings import Settings
    from kernelpick.resolver.sources import Source

    settings = Settings.from_environment()
    source, chosen = Source(settings.source, TIMEOUT_S, settings), os.environ.get(_CHOSEN)
    digest = settings.pin or (None if chosen == _NONE else chosen)
    return source.named(digest) if digest else source.first()
