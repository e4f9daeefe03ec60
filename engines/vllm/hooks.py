"""The plugin's entries in vLLM's registries: its MXFP4 quantisation, its model loaders and its compile cache's key.

Every process of the engine imports this. Only a worker, when it loads a model, imports the kernels.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor import model_loader
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import get_quantization_config, register_quantization_config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config

from kernelpick.core.snapshot.document import Snapshot

if TYPE_CHECKING:
    from kernelpick.engines.vllm.takeover import Takeover

_log = logging.getLogger("vllm.kernelpick")


class Worker:
    """The plugin's state in one process. Without a snapshot it takes no layer, but still tells the other ranks so."""

    def __init__(self, kinds: Collection[str]) -> None:
        self.kinds = kinds
        self.snapshot: Snapshot | None = None
        self.takeover: Takeover | None = None
        self._has_begun = False

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            with self.guarded():
                from kernelpick.engines.vllm.takeover import Takeover, agree_among_ranks

                agree_among_ranks(self.snapshot)
                self.takeover = Takeover(self.snapshot, self.kinds) if self.snapshot else None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - nothing may stop the engine.
            _warn_once(
                f"kernelpick: vLLM keeps the layers that were not yet taken, after {type(error).__name__}: {error}"
            )


_warn_once = functools.cache(_log.warning)
_worker = Worker(())


def install(kinds: Collection[str]) -> Worker:
    global _worker
    _worker = Worker(kinds)
    model_loader._LOAD_FORMAT_TO_MODEL_LOADER = _Loaders(model_loader._LOAD_FORMAT_TO_MODEL_LOADER)
    envs.environment_variables["KERNELPICK_LAYERS"] = lambda: _worker.takeover and _worker.takeover.fingerprint
    for ours in (KernelpickGptOssMxfp4Config, KernelpickMxfp4Config):
        # Another plugin's class stays, and its layers are reported as left.
        if get_quantization_config(ours.get_name()) in ours.__bases__:
            register_quantization_config(ours.get_name())(ours)
    return _worker


def takeover() -> Takeover | None:
    return _worker.takeover


class _Experts:
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)  # type: ignore[misc]
        if _worker.takeover and isinstance(layer, RoutedExperts):
            with _worker.guarded():
                _worker.takeover.take_experts(layer, method, get_current_vllm_config())
        return method


class KernelpickGptOssMxfp4Config(_Experts, GptOssMxfp4Config):
    pass


class KernelpickMxfp4Config(_Experts, Mxfp4Config):
    pass


class _Loaders(dict[str, type]):
    """Extends each loader as it is asked for, so that those of plugins that come after this one are covered too.

    vLLM's registry of layers goes by exact class name, and would miss every subclass that a model defines. The end
    of loading sees them all, after the model has put in its own kernels.
    """

    def __getitem__(self, load_format: str) -> type:
        return _taking_layers(super().__getitem__(load_format))


@functools.cache
def _taking_layers(loader: Any) -> type:
    def load_model(self: Any, vllm_config: Any, *arguments: Any, **keywords: Any) -> Any:
        _worker.begin()
        model = loader.load_model(self, vllm_config, *arguments, **keywords)
        if _worker.takeover:
            with _worker.guarded():
                _worker.takeover.take_rest(model, vllm_config)
        return model

    return type(loader.__name__, (loader,), {"load_model": load_model})
