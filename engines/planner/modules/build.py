"""A language model without weights, built by the code that is installed with `transformers`.

Nothing that a config names is imported or downloaded: not its `auto_map`, and not a kernel from the hub.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kernelpick.core.errors import InputError, show
from kernelpick.engines.planner.config import MAX_LAYERS

_MAX_MODULES = 200_000
_LEFT_OUT = re.compile(r"^_|auto_map|implementation|quantization|backbone|dtype$|(vision|audio)_config")


def build(nest: Sequence[Mapping[str, Any]]) -> Any:
    """`nest` is the language model's config, and then those around it. Raises `InputError` with why it cannot."""
    for key, value in nest[0].items():
        if re.search(r"layers?$", key.lower()) and type(value) is int and value > MAX_LAYERS:
            raise InputError(f"{show(key)} is over the limit of {MAX_LAYERS}")
    with _quietly(), _bounded(), no_init_weights(), torch.device("meta"):
        try:
            kind = _config_class(nest)
            config = kind.from_dict(_arguments(nest[0], kind))
            if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                maker: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind]
            else:  # The language model inside another, without its head.
                maker = getattr(transformers, kind.__name__.removesuffix("Config") + "Model")
            return maker._from_config(config, attn_implementation="eager").eval()
        except InputError:
            raise
        except Exception as error:  # noqa: BLE001 - another project's code, on a user's values.
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise InputError(f"transformers cannot build it ({ascii(cause[:200])[1:-1]})") from None


def _config_class(nest: Sequence[Mapping[str, Any]]) -> Any:
    """By the model's type, or else by its architecture, which is what engines go by."""
    own, outer = (str(config.get("model_type")) for config in (nest[0], nest[min(1, len(nest) - 1)]))
    if own not in CONFIG_MAPPING:
        listed = nest[0].get("architectures")
        names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        own = next((kind for kind, name in names if isinstance(listed, list) and name in listed), own)
    is_known = own in CONFIG_MAPPING
    if not is_known and (outer not in CONFIG_MAPPING or "model_type" in nest[0]):
        raise InputError(f"transformers {transformers.__version__} does not know {show(own)}")
    kind: Any = CONFIG_MAPPING[own if is_known else outer]
    kind = kind.sub_configs.get("text_config", kind if is_known else None)
    if not hasattr(kind, "model_type") or any("backbone" in name or "vision" in name for name in kind.sub_configs):
        raise InputError(f"transformers has no language model of its own for {show(own if is_known else outer)}")
    return kind


def _arguments(values: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """A copy, with infinities as `transformers` saves them read back, and with keys typed in capitals mended."""
    values = json.loads(json.dumps(values), object_hook=lambda o: float(o["__float__"]) if "__float__" in o else o)
    arguments = {key.strip().lower() if hasattr(kind, key.strip().lower()) else key: v for key, v in values.items()}
    return {
        key: value
        for key, value in arguments.items()
        if key != "model_type" and not _LEFT_OUT.search(key.strip().lower())
    }


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _bounded() -> Any:
    count = itertools.count()

    def check(*_: Any) -> None:
        if next(count) > _MAX_MODULES:
            raise OverflowError(f"it has over {_MAX_MODULES} modules")

    return torch.nn.modules.module.register_module_module_registration_hook(check)
