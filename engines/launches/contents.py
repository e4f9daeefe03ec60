"""What a recording keeps of a tensor's values: all of an index, and of anything else four rounded figures."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Any

import torch

from kernelpick.core.errors import LeftAloneError
from kernelpick.engines.launches.limits import MAX_TENSOR_BYTES
from kernelpick.kernels.authoring.tensors import FP4, bits, stored

# Only an argument's name tells token ids from an index, so one that says neither is not kept.
_TEXT = re.compile(r"tok|input_id|prompt|label|target|vocab|sampled|draft|word|argmax|bin_count|^(y|ids?)(_ptr)?$")
# In a kernel that works on the vocabulary, these are token ids too, or tell them.
_ON_VOCABULARY = re.compile(r"sampl|logprob|embed|vocab|entropy|grammar|structured")
_PICKS = re.compile(r"topk|ind(ex|ices)|bitmask")
_ABOUT_TEXT = re.compile(
    r"(^|_)(num|n|cu)_|sorted_token|req_to_|block_idx|(tok|token|tokens|prompt)_?(ind|idx|len|offs|count|chunk|pos|to_)"
)
_INDEX = re.compile(
    r"ind(ex|ic|ptr)|idx|off(set|s)|table|len|start|end|loc|slot|pos|count|cnt|cumsum|(^|_)(cu|num|n)_|expert|topk"
    r"|block|page|seq|batch|map|perm|order|sorted|row|col|req_|stride|size|mask|lock"
)
# Where the addresses of a process and of its GPUs lie.
_ADDRESSES = range(1 << 40, 1 << 48)
_SAMPLE = 1 << 16


def refuse_an_address(name: str, value: object) -> None:
    if isinstance(value, int) and int(value) in _ADDRESSES and value % 16 == 0:
        raise LeftAloneError(f"`{name}` seems to be an address, which would mean nothing in a replay")


def contents_of(
    name: str, tensor: torch.Tensor, keep: Collection[str], save: Callable[[bytes], str], kernel: str = ""
) -> dict[str, Any]:
    """With neither `blob` nor `spread`, a replay takes zeros for integers, and a standard normal for floats."""
    tensor, word = stored(tensor.detach()), name.lower()
    if not tensor.numel():
        return {}
    if name not in keep and tensor.dtype != torch.bool:
        if tensor.is_floating_point() or tensor.element_size() == 1:
            return _spread(tensor)
        is_text = _TEXT.search(word) or (_PICKS.search(word) and _ON_VOCABULARY.search(kernel.lower()))
        if is_text and not _ABOUT_TEXT.search(word):
            return {}
        if not _INDEX.search(word) and not _ABOUT_TEXT.search(word):
            return _unnamed(name, tensor)
    return _whole(name, tensor, save)


def _unnamed(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    if tensor.dtype == torch.int32 and _sample(tensor).abs().median() > 1 << 24:  # Packed weights.
        return _spread(tensor)
    if bits(tensor).any():
        raise LeftAloneError(f"`{name}` may be an index, or token ids. If it may be stored, record with --keep {name}")
    return {}


def _whole(name: str, tensor: torch.Tensor, save: Callable[[bytes], str]) -> dict[str, Any]:
    if tensor.nbytes > MAX_TENSOR_BYTES:
        raise LeftAloneError(f"`{name}` would have to be kept, and is over {MAX_TENSOR_BYTES >> 20} MiB")
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).view(-1)
    if values.element_size() == 8 and not values.is_floating_point():
        numbers = values.view(torch.int64)
        if 8 * ((numbers >= _ADDRESSES.start) & (numbers < _ADDRESSES.stop)).sum() > numbers.count_nonzero():
            raise LeftAloneError(f"`{name}` seems to hold addresses, which would mean nothing in a replay")
    return {"blob": save(values.view(torch.uint8).numpy().tobytes())}


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """From the start, where a cache's used part is."""
    while tensor.numel() > _SAMPLE:
        longest = max(range(tensor.ndim), key=tensor.size)
        tensor = tensor.narrow(longest, 0, -(-tensor.size(longest) // 2))
    return tensor.cpu().double().flatten()


def _spread(tensor: torch.Tensor) -> dict[str, Any]:
    if tensor.dtype == FP4:
        return {}
    values = _sample(tensor)
    if tensor.is_floating_point():
        # Zeros are a cache's unused part. What is not finite, or is huge, is most likely memory never written.
        values = values[values != 0]
        if not values.numel() or not 1e-12 < values.abs().max() < 1e12:
            return {}
        figures = values.mean(), values.std(correction=0), values.min(), values.max()
        return {"spread": [float(f"{float(figure):.2g}") for figure in figures]}
    return {"spread": [0.0, 0.0, float(values.min()), float(values.max())]}
