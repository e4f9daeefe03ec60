"""What vLLM's MoE functions ask of the rest of vLLM: the device, the settings and a log."""

from __future__ import annotations

import functools
import re
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelpick.core.hardware.target import Target


class Platform:
    """Answers as vLLM's `current_platform` would. `find` gives the target and its name, and is called on first use."""

    def __init__(self, find: Callable[[], tuple[Target, str]]) -> None:
        self._find = functools.cache(find)

    @property
    def target(self) -> Target:
        return self._find()[0]

    def get_device_name(self, device_id: int = 0) -> str:
        return self._find()[1]

    def is_cuda(self) -> bool:
        return self.target.backend == "cuda"

    def is_rocm(self) -> bool:
        return self.target.backend == "hip"

    def is_cuda_alike(self) -> bool:
        return self.target.backend != "cpu"

    def is_xpu(self) -> bool:
        return False

    def is_device_capability(self, capability: int, device_id: int = 0) -> bool:
        return self._capability == capability

    def has_device_capability(self, capability: int, device_id: int = 0) -> bool:
        return self._capability >= capability

    def is_device_capability_family(self, capability: int, device_id: int = 0) -> bool:
        return self._capability // 10 == capability // 10

    @property
    def _capability(self) -> int:
        """sm_90 is 90, and gfx942 is 94."""
        arch = self.target.arch
        return int(arch[3:]) if self.is_cuda() else int(arch[3:-1]) if self.is_rocm() else 0


class _Settings:
    """vLLM's environment variables, but with the folder of tuned files given, and those files in use."""

    def __init__(self, root: Path, folder: Path | None) -> None:
        self.VLLM_TUNED_CONFIG_FOLDER = folder and str(folder)
        self.VLLM_BATCH_INVARIANT = False
        self._root = root

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("VLLM_"):
            raise AttributeError(name)
        return _variables(self._root)[name]()


@functools.cache
def _variables(root: Path) -> Any:
    return runpy.run_path(str(root / "envs.py"))["environment_variables"]


class _Silence:
    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments, **options: None


def stand_ins(root: Path, platform: Platform, folder: Path | None = None) -> dict[str, Any]:
    """vLLM's `re` is the package `regex`, which its files alone do not bring."""
    return {"current_platform": platform, "envs": _Settings(root, folder), "logger": _Silence(), "re": re}
