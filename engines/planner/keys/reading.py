"""All of a model's layers, and what the keys leave open."""

from __future__ import annotations

import json
from importlib import resources

from kernelpick.core.errors import show
from kernelpick.engines.planner.checkpoint import Checkpoint
from kernelpick.engines.planner.keys.attention import read_attention
from kernelpick.engines.planner.keys.feed_forward import read_feed_forward
from kernelpick.engines.planner.keys.layers import layer_kinds
from kernelpick.engines.planner.rank import Rank

_MAX_NAMED = 20
# The architectures whose reading the tests hold against their real modules. `implied` is what their code says and
# their keys may not. `needs` are the keys, with `|` between alternatives, whose defaults are not the reading's.
CHECKED = json.loads(resources.files(__package__).joinpath("checked.json").read_text(encoding="utf-8"))


def read_keys(rank: Rank, layers: int, model_type: str | None) -> None:
    if model_type in CHECKED:
        rank.config.imply(CHECKED[model_type].get("implied", {}))
        given = {key.strip().lower() for key in rank.config.given}
        for names in (need.split("|") for need in CHECKED[model_type].get("needs", ())):
            if given.isdisjoint(names):
                rank.unaccounted(names[0], "the config leaves this to the model's code, so a shape may be wrong")
    else:
        rank.unaccounted(
            f"what only the code of {show(model_type) if model_type else 'the model'} says",
            "the reading was never checked for this architecture, so a shape or a count may be wrong",
        )
    rank.config.ignore("vocab_size")
    kinds = layer_kinds(rank.config, layers)
    read_attention(rank, kinds)
    read_feed_forward(rank, kinds)
    for name in rank.config.unread()[:_MAX_NAMED]:
        rank.unaccounted(name, "plan does not know this key, so the layers that it shapes may be missing or wrong")


def name_the_rest(rank: Rank, layers: int, checkpoint: Checkpoint) -> None:
    """The checkpoint's matrices that no part of the reading stands for."""
    names: dict[str, None] = {}
    for (layer, name), weight in checkpoint.weights.items():
        if 0 <= layer < layers and (layer, name) not in rank.quantization.claimed and "conv1d" not in name:
            names[name[:80]] = None
            if len(weight.values.shape) == 2 and "experts." not in name:
                rank.coverage.total += weight.size * min(weight.bits, 16) / 8 / rank.options.tp
    for name in list(names)[:_MAX_NAMED]:
        rank.draft.doubt(name, "the checkpoint has these weights, and no key accounts for them")
