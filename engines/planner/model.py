"""The calls that one GPU makes to run a language model, from its `config.json`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from kernelpick.core.errors import InputError, show
from kernelpick.engines.planner.attention import plan_attention
from kernelpick.engines.planner.config import MAX_LAYERS, Config
from kernelpick.engines.planner.draft import Draft
from kernelpick.engines.planner.feed_forward import plan_feed_forward
from kernelpick.engines.planner.options import DTYPES, Options
from kernelpick.engines.planner.quantization import Quantization
from kernelpick.engines.planner.rank import Rank

_INNER = ("text_config", "llm_config", "language_config", "thinker_config")
_HIDDEN = ("hidden_size", "d_model", "n_embd")
_VOCABULARY_STEP = 64


def plan_model(document: Mapping[str, Any], options: Options, draft: Draft) -> None:
    nest = [Config(document)]
    while len(nest) < 3 and (inner := next(filter(None, map(nest[0].section, _INNER)), None)):
        nest.insert(0, inner)
    config = nest[0]
    if len(nest) == 1 and not any(name in config for name in _HIDDEN):
        raise InputError(
            "it has no hidden_size or text_config. Name the config.json that lies beside a model's weights"
        )
    hidden, layers = config.need(*_HIDDEN), config.need("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if layers > MAX_LAYERS:
        raise InputError(f"{layers} layers are over the limit of {MAX_LAYERS}; check num_hidden_layers")
    stored = next(filter(None, (part.section("quantization_config") for part in nest)), None)
    quantization = Quantization(stored, layers)
    if quantization.strange:
        draft.assume(f"quantization_config's exclusions {', '.join(quantization.strange[:5])} match nothing")
    rank = Rank(config, quantization, options, draft, hidden, options.dtype or _dtype(nest, draft))

    plan_attention(rank, layers)
    plan_feed_forward(rank, layers)
    if vocabulary := config.size("vocab_size"):
        step = math.lcm(_VOCABULARY_STEP, options.tp)
        rows = -(vocabulary // -step) * step // options.tp
        rank.add("output head", "gemm", 1, per_request=True, n=rows, k=hidden, dtype=rank.dtype)
    else:
        draft.skip("output head", "vocab_size is missing")

    if config.size("num_nextn_predict_layers") or config.size("mtp_num_hidden_layers"):
        draft.skip("multi-token prediction", "only the main layers are planned")
    for name in (name for name in ("vision_config", "audio_config") for part in nest if name in part):
        draft.skip(name, "only the language model is planned")
    for name in config.unread():
        draft.skip(name, "plan does not know this key, so the layers that it shapes may be missing or wrong")


def _dtype(nest: list[Config], draft: Draft) -> str:
    name = next(filter(None, (part.word("dtype") or part.word("torch_dtype") for part in nest)), None)
    dtype = name and DTYPES.get(name.removeprefix("torch."), name)
    if dtype in ("bf16", "fp16"):
        return dtype
    draft.assume(f"the model runs in bf16, though its dtype is {show(name) if name else 'not given'}. See --dtype")
    return "bf16"
