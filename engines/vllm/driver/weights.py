"""Random weights that route tokens apart. vLLM's own are near zero, so that every token goes to the same experts."""

from __future__ import annotations

import math
import zlib
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

_MXFP4_GROUP = 32
# Of evenly drawn 4-bit floats, under scales that are evenly drawn from three neighbouring powers of two.
_MXFP4_RMS = 3.9
_BIAS_STD = 0.05
# A decided router gives its last expert little weight, so that a flip on a near-tie changes little.
_ROUTER_GAIN = 3
# Twice what the layers add together. With less, they would amplify rounding until it looks like a fault.
_EMBEDDING_GAIN = 1.4


class RandomLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        fill(model, model_config.hf_text_config.num_hidden_layers)


@torch.no_grad()
def fill(model: torch.nn.Module, layers: int) -> None:
    """Each parameter is seeded by its name, and padding is zero, so that every backend gets the same model."""
    for name, parameter in model.named_parameters():
        path, _, own_name = name.rpartition(".")
        module = model.get_submodule(path)
        if parameter.is_meta or not (parameter.is_floating_point() or parameter.dtype == torch.uint8):
            raise ValueError(f"--random-weights cannot fill {name}, as this model quantises it. Use its real weights")
        parameter.zero_()
        region = _unpadded(module, own_name)
        generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
        region.copy_(_draw(module, name, region, layers, generator))


def _draw(
    module: torch.nn.Module, name: str, like: torch.Tensor, layers: int, generator: torch.Generator
) -> torch.Tensor:
    """A product keeps the size of its input."""
    own_name = name.rpartition(".")[2]
    if like.dtype == torch.uint8:
        low, high = 0, 256
        if "scale" in own_name:
            middle = round(127 - math.log2(_MXFP4_RMS * math.sqrt(like.shape[-1] * _MXFP4_GROUP)))
            low, high = middle - 1, middle + 2
        return like.new_empty(like.shape).random_(low, high, generator=generator)
    if "scale" in own_name:
        weight = own_name.partition("_scale")[0]
        inputs = _unpadded(module, weight).shape[-1] if weight.endswith("weight") else 1
        return torch.tensor(inputs**-0.5)

    values = like.new_empty(like.shape, dtype=torch.bfloat16).normal_(generator=generator)
    if "bias" in own_name or like.dim() < 2:
        if "norm" in name and own_name == "weight":
            # Signs keep a head that is tied to the embedding from repeating its input. Gemma's norms add one.
            return values.sign() - type(module).__name__.startswith("Gemma") * 1.0
        return values.mul_(0 if "correction" in own_name else _BIAS_STD)
    if like.element_size() == 1:
        return values  # FP8, which has scales.
    if type(module).__name__ == "VocabParallelEmbedding":
        return values.mul_(_EMBEDDING_GAIN * math.sqrt(layers))
    is_router = name.endswith((".router.weight", ".gate.weight"))
    return values.mul_((_ROUTER_GAIN if is_router else 1) / math.sqrt(like.shape[-1]))


def _unpadded(module: torch.nn.Module, name: str) -> torch.Tensor:
    """The part that a checkpoint would fill. Each of the experts' backends pads the two widths in its own way."""
    data: torch.Tensor = getattr(module, name).data
    if not isinstance(module, RoutedExperts) or not name.startswith(("w13_", "w2_")):
        return data
    moe, is_first = module.moe_config, name.startswith("w13_")
    if data.dim() < (2 if name.endswith("bias") else 3):
        return data
    hidden = moe.hidden_dim_unpadded, moe.hidden_dim
    inner = math.ceil(moe.intermediate_size_per_partition_unpadded / _MXFP4_GROUP) * _MXFP4_GROUP
    inter = inner, moe.intermediate_size_per_partition
    rows, columns = (inter, hidden) if is_first else (hidden, inter)
    if data.dim() > 2:
        data = data[..., : data.shape[-1] * columns[0] // columns[1]]
    # Gate and up are two halves, each padded, but for gpt-oss, which interleaves them.
    halves = 2 if is_first and moe.is_act_and_mul and module.activation.value != "swigluoai" else 1
    data = data.unflatten(1, (halves, -1))
    return data[:, :, : data.shape[2] * rows[0] // rows[1]]
