"""vLLM's own layers, called on given tensors. In an engine they are the model's; in the tuner they are built here."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import HashStore
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import mxfp4
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

from kernelpick.engines.plugin.ops.experts import Experts

# One layer for each size of weight stands for all: vLLM chooses its kernel by that alone.
_layers: dict[tuple[Any, ...], Any] = {}


def adopt(kind: str, layer: Any, bias: Tensor | None) -> None:
    """Has a model's layer, as it is now, answer for its family."""
    own = _layers[_key(kind, layer.weight, bias)] = copy.copy(layer)
    own.quant_method = copy.copy(layer.quant_method)


def _key(kind: str, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    return kind, weight.shape, weight.dtype, bias is None


def _holding(kind: str, weight: Tensor, bias: Tensor | None, build: Callable[..., Any]) -> Any:
    if _key(kind, weight, bias) not in _layers:
        with one_rank(VllmConfig(), weight.device, weight.dtype), torch.device("meta"):
            built = build(weight.shape[1], weight.shape[0], bias=bias is not None)
            built.quant_method.process_weights_after_loading(built)
        adopt(kind, built, bias)
    layer = _layers[_key(kind, weight, bias)]
    layer._parameters = {"weight": weight, "bias": bias}
    return layer


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    layer = _holding("linear", weight, bias, ReplicatedLinear)
    return layer.quant_method.apply(layer, x, bias)  # type: ignore[no-any-return]


def router(x: Tensor, weight: Tensor) -> Tensor:
    result = _holding("router", weight, None, functools.partial(GateLinear, out_dtype=torch.float32)).forward(x)
    return result[0] if isinstance(result, tuple) else result  # type: ignore[no-any-return]


def mxfp4_experts(plain: Experts, x: Tensor, logits: Tensor, is_timed: bool) -> Tensor:
    runner, config = _runner(plain)
    model_dim = x.shape[1]
    # The engine pads x for some backends, and can fuse that into the norm before it. So it is not timed.
    padded = (_padded if is_timed else _padded.__wrapped__)(runner, x)
    with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=len(x)):
        return runner._apply_quant_method(padded, logits, None)[1][:, :model_dim]  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=4)
def _padded(runner: Any, x: Tensor) -> Tensor:
    return runner._maybe_pad_hidden_states(None, x)[0]  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1)
def _runner(plain: Experts) -> tuple[Any, Any]:
    """The layer as the model builds it, with whichever backend vLLM chooses here."""
    count, model_dim, inter_dim = plain.down.shape
    ranks = 1 if plain.expert_map is None else len(plain.expert_map) // count
    if plain.activation == "gpt_oss":
        own = {"quant_config": mxfp4.GptOssMxfp4Config(), "activation": "swigluoai", "has_bias": True}
    else:
        own = {"quant_config": mxfp4.Mxfp4Config(), "activation": "situ", "scoring_func": "sigmoid"}
        own |= {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
        own |= {"e_score_correction_bias": plain.score_bias, "router_logits_dtype": torch.float32}
        own |= {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
    factory = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
    config = config_with_model(ranks > 1)
    with one_rank(config, plain.down.device, torch.bfloat16), plain.down.device:
        runner = factory(count * ranks, plain.top_k, model_dim, inter_dim, tp_size=ranks, prefix="experts", **own)
        layer, halves = runner.routed_experts, 1 if plain.gate_up.form.interleaved else 2
        for name, parts, weights, bias in (
            ("w13", halves, plain.gate_up, plain.gate_up_bias),
            ("w2", 1, plain.down, plain.down_bias),
        ):
            for suffix, given in (("weight", weights.codes), ("weight_scale", weights.scales), ("bias", bias)):
                if given is not None:
                    _fill(getattr(layer, f"{name}_{suffix}").data, given, parts)
        layer.quant_method.process_weights_after_loading(layer)
        layer._ensure_moe_quant_config_init()
    return runner, config


def _fill(padded: Tensor, given: Tensor, parts: int) -> None:
    """The rows are `parts` runs, each padded on its own."""
    padded, given = (tensor.unflatten(1, (parts, -1)) for tensor in (padded, given))
    padded[tuple(slice(size) for size in given.shape)] = given


def config_with_model(expert_parallel: bool) -> Any:
    """The choice of a backend for experts reads a model's config, though none of its sizes."""
    model = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "num_hidden_layers": 2}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        return EngineArgs(
            model=folder, dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True, max_model_len=2048,
            enable_expert_parallel=expert_parallel,
        ).create_engine_config()  # fmt: skip


@contextlib.contextmanager
def one_rank(config: Any, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """As much of a one-rank engine as a layer needs."""
    with set_current_vllm_config(config), set_default_torch_dtype(dtype):
        if not distributed.model_parallel_is_initialized():
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=HashStore())
            distributed.init_distributed_environment(1, 0, local_rank=0, backend="gloo")
            distributed.initialize_model_parallel(1, 1)
            workspace.init_workspace_manager(device)
        yield
