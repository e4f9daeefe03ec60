"""All of a model's modules. Each matrix is planned, or named as not accounted for."""

from __future__ import annotations

import inspect
import math
import re
import sys
from collections import Counter
from typing import Any

from kernelpick.engines.planner.config import Config
from kernelpick.engines.planner.keys.feed_forward import TOP_K
from kernelpick.engines.planner.modules.attention import take_attention
from kernelpick.engines.planner.modules.block import Block, blocks_of, own_weights
from kernelpick.engines.planner.modules.feed_forward import take_mixture, take_mlp
from kernelpick.engines.planner.rank import Rank

_REPEATS = re.compile(r"loop|cycles|recurren(ce|t_steps)|ut_steps")


def read_modules(rank: Rank, model: Any, given: Config) -> None:
    head, taken = model.get_output_embeddings(), set()
    left: Counter[str] = Counter()
    for block in blocks_of(model):
        if id(block.module) not in taken:
            block.take(*(name for name, child in block.module.named_children() if child is head))
            take_attention(rank, block)
            take_mlp(rank, block)
            take_mixture(rank, block)
            taken |= {id(module) for name in block.inner_taken for module in getattr(block.module, name).modules()}
            _weigh_the_rest(rank, block, left)
    for part, count in left.items():
        rank.draft.doubt(part + f" in {count} layers" * (count > 1), "plan does not know how an engine runs them")
    _compare_keys(rank, model, given)


def _compare_keys(rank: Rank, model: Any, given: Config) -> None:
    """A config may be for other code of the same name, or leave sizes to the class's defaults."""
    kind, values = type(model.config), model.config.to_dict()
    code = "".join(inspect.getsource(sys.modules[each.__module__]) for each in (kind, type(model)))
    given.ignore(*TOP_K, *(key for key in given if key in code or hasattr(kind, key)))
    for name in given.unread():
        rank.unaccounted(name, f"transformers' {type(model).__name__} does not read it, so a part may be missing")
    renamed = {new for pair in kind.attribute_map.items() if any(name in given for name in pair) for new in pair}
    absent = (key for key in Config(values).unread() if key not in given and key not in renamed)
    if filled := [key for key in absent if values.get(key) == getattr(kind, key, None)]:
        rank.draft.assume(f"transformers gives the values of {', '.join(filled)}, which the config leaves out")
    for key, value in values.items():
        if _REPEATS.search(key) and (type(value) is int and value > 1):
            rank.unaccounted(key, "layers may run more than once in a step, and each is counted once")


def _weigh_the_rest(rank: Rank, block: Block, left: Counter[str]) -> None:
    shapes = {name: matrix[:2] for name, matrix in block.matrices.items()} | own_weights(block.module)
    for name, shape in shapes.items():
        path = f"{block.path}.{name}".strip(".")
        left[f"{path} ({' x '.join(map(str, shape))})"] += len(block.layers)
        for storage, calls in rank.stored(block.layers, path).items():
            rank.weigh(calls * math.prod(shape) / rank.options.tp, storage, is_covered=False)
