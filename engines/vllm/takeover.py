"""What the plugin does in a worker: it weighs each layer, takes those with evidence, compiles ahead and reports."""

from __future__ import annotations

import logging
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import torch
from vllm import distributed
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from kernelpick import kernels
from kernelpick.core.errors import KernelpickError
from kernelpick.core.settings import Settings
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.values import content_hash
from kernelpick.engines.vllm.census import layers_of, within_limits
from kernelpick.engines.vllm.layers import calls, experts
from kernelpick.engines.vllm.layers.layer import Layer, kept_on, spans
from kernelpick.engines.vllm.layers.limits import device_of
from kernelpick.engines.vllm.releases import setting
from kernelpick.kernels.runtime import dispatch, hardware
from kernelpick.resolver import Resolver

if TYPE_CHECKING:
    from kernelpick.engines.launches.overrides import Overrides

_log = logging.getLogger("vllm.kernelpick")
_MISSED = "the plugin's quantisation method was not the one that built it"


class Takeover:
    """One worker's. Its snapshot never changes: a captured graph would go on running the old kernels anyway."""

    def __init__(self, snapshot: Snapshot, kinds: Collection[str]) -> None:
        self._snapshot, self._kinds = snapshot, kinds
        self._taken: list[bool] = []
        self.overrides: Overrides | None = None
        self._reports = Settings.from_environment().source is not None
        kernels.use_resolver(Resolver(pin=snapshot))

    @property
    def fingerprint(self) -> str:
        """Of all that changes a traced graph. The tiles inside a node do not."""
        return content_hash([version("kernelpick"), self._taken])

    def take_experts(self, module: Any, method: Any, config: Any) -> None:
        self._decide(within_limits(experts.describe(module, method, config), config).keep_on(module), config)

    def take_rest(self, model: Any, config: Any) -> None:
        """After the model has loaded, and has made its own changes to its layers."""
        layers = []
        for module, layer in layers_of(model, config):
            if not kept_on(module):
                layer.keep_on(module)
                if layer.kind == "experts":
                    layer.why = layer.why or _MISSED
                else:
                    self._decide(layer, config)
            layers.append(layer)
        if distributed.get_tensor_model_parallel_rank() == 0:
            self._report(layers, config)
        self._count_misses(layers, device_of(config))
        self._compile_ahead(layers)
        for module in model.modules():
            if isinstance(module, LogitsProcessor):
                self._watch(module, layers)
        self._override(hardware.target_of(device_of(config)).arch)

    def _override(self, arch: str) -> None:
        """Before the first step, and so before any graph's capture."""
        has_winners = any(spec.launch for spec in self._snapshot.ops.values())
        if has_winners and "kernels" in self._kinds and not self.overrides:
            from kernelpick.engines.vllm.overriding import override_kernels

            self.overrides = override_kernels(arch)

    def _decide(self, layer: Layer, config: Any) -> None:
        if layer.op and layer.kind not in self._kinds:
            layer.why = "KERNELPICK_APPLY leaves it out"
        elif layer.op:
            layer.take_on_evidence(device_of(config))
        self._taken.append(bool(layer.sizes))

    def _report(self, layers: Sequence[Layer], config: Any) -> None:
        target = hardware.target_of(device_of(config))
        _log.info(
            "kernelpick: snapshot %s on %s, for vLLM %s", self._snapshot.digest[:12], target, setting()["release"]
        )
        for (kind, what, sizes), count in Counter((x.kind, x.what, spans(x.sizes)) for x in layers if x.sizes).items():
            _log.info("kernelpick: took %d x %s (%s) at %s tokens", count, kind, what, sizes)
        left: dict[str, Counter[str]] = defaultdict(Counter)
        for layer in layers:
            if not layer.sizes:
                left[layer.why][layer.kind] += 1
        for why, kinds in left.items():
            _log.info("kernelpick: left %s: %s", ", ".join(f"{n} x {kind}" for kind, n in kinds.items()), why)
        if any(layer.tunable for layer in layers):
            _log.info("kernelpick: to tune them: %s", _command(config))

    def _count_misses(self, layers: Sequence[Layer], device: int) -> None:
        """The layers that are left make no lookups, so this is how `tune --from-traffic` learns of them."""
        for layer in {(x.op, x.family): x for x in layers if x.tunable and x.op}.values():
            assert layer.op
            for op, family in (*layer.parts, (layer.op, layer.family)):
                chosen = (
                    dispatch.resolve_family(op, device, dict(family)).fields
                    if any(f.per_family for f in op.fields)
                    else {}
                )
                for tokens in layer.tokens:
                    dispatch.count_miss(op, device, {**family, **chosen, "tokens": tokens})

    def _compile_ahead(self, layers: Sequence[Layer]) -> None:
        """So that no request waits for a compiler, and a winner that will not build is found and replaced now."""
        rehearsed = {(x.op, x.family): x for x in layers if x.sizes and x.rehearse}.values()
        with torch.no_grad():
            for layer in rehearsed:
                assert layer.rehearse
                for tokens in (layer.sizes[0][0], min(layer.sizes[-1][1], max(2, layer.sizes[-1][0]))):
                    layer.rehearse(tokens)
        if rehearsed:
            kernels.warm_up(max(layer.sizes[-1][1] for layer in rehearsed))
        calls.forget()

    def _watch(self, logits_processor: Any, layers: Sequence[Layer]) -> None:
        """The logits are computed after each step and outside its graph, where Python still runs."""
        unseen = [layer for layer in layers if layer.sizes and layer.kind in ("linear", "router")]

        def after_step(_: Any, __: Any, logits: Any) -> None:
            if unseen:
                _report_bypassed(unseen)
                unseen.clear()
            if self._reports and logits is not None:
                kernels.report_step(len(logits))

        logits_processor.register_forward_hook(after_step)


def _report_bypassed(layers: Sequence[Layer]) -> None:
    """Some models multiply by a layer's weight without calling the layer."""
    bypassed = [layer for layer in layers if layer.op and not calls.was_called(layer.op, layer.family)]
    for (kind, what), count in Counter((layer.kind, layer.what) for layer in bypassed).items():
        _log.warning(
            "kernelpick: %d x %s (%s) was taken, but the model's first step did not call it", count, kind, what
        )
    for layer in bypassed:
        layer.sizes, layer.why = (), "the model's first step did not call it"


def agree_among_ranks(snapshot: Snapshot | None) -> None:
    """Ranks that padded their experts differently would wait for each other for ever, so all take layers or none."""
    group = distributed.get_tp_group()
    digests = [snapshot and snapshot.digest] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(digests, digests[0], group=group.cpu_group)
    if snapshot and len(set(digests)) > 1:
        raise KernelpickError("the ranks have different snapshots. Name one for all in KERNELPICK_PIN")


def _command(config: Any) -> str:
    words = ["kernelpick", "accelerate", config.model_config.model, "--engine", "vllm", "-o", "winners.json"]
    parallel = config.parallel_config
    if parallel.tensor_parallel_size > 1:
        words += ["--tp", str(parallel.tensor_parallel_size)]
    if parallel.enable_expert_parallel:
        words += ["--engine-arg", "enable_expert_parallel=true"]
    return shlex.join(
        [*words, "--engine-arg", f"max_num_batched_tokens={config.scheduler_config.max_num_batched_tokens}"]
    )
