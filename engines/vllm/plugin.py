"""The vLLM plugin: at start-up it writes the winners at `KERNELPICK_SOURCE` to a folder, and points vLLM at it.

vLLM calls `register` in each of its processes, and an exception there would stop the engine.
"""

from __future__ import annotations

import logging
import os

# Under vLLM's logger, since that alone has a handler in the engine.
_log = logging.getLogger("vllm.kernelpick")


def register() -> None:
    """Does nothing unless `KERNELPICK_SOURCE` is set. After any failure vLLM goes on as it would have."""
    if not os.environ.get("KERNELPICK_SOURCE", "").strip():
        return
    try:
        from kernelpick.engines.vllm.triton_moe.start_up import provide_files

        provide_files(_log)
    except Exception as error:  # noqa: BLE001 - nothing may stop the engine.
        _log.warning("kernelpick: vLLM keeps its own MoE configs, after %s: %s", type(error).__name__, error)
