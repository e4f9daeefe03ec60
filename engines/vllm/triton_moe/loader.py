"""The config that vLLM itself picks for a shape, by its own loader and heuristic. It needs no torch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelpick.engines.excerpt import Excerpt
from kernelpick.engines.vllm.triton_moe.fields import SCALE_BLOCK
from kernelpick.engines.vllm.triton_moe.installation import MOE
from kernelpick.engines.vllm.triton_moe.stand_ins import Platform, stand_ins

Config = dict[str, Any]
# Each of the op's dtypes in vLLM's words: its name for the dtype, and the block of weights that shares a scale.
QUANTISATION = {"bf16": (None, None), "fp8_block": ("fp8_w8a8", (SCALE_BLOCK, SCALE_BLOCK))}


class Loader:
    """`folder` takes the place of `VLLM_TUNED_CONFIG_FOLDER`, whose own value is never read."""

    def __init__(self, root: Path, platform: Platform, folder: Path | None = None) -> None:
        excerpt = Excerpt(root, stand_ins(root, platform, folder))
        self._optimal, self._default, self._file = (
            excerpt.get(MOE, name) for name in ("try_get_optimal_moe_config", "get_default_config", "get_moe_configs")
        )

    def chosen(self, shape: Mapping[str, Any]) -> Config:
        """From the file for the shape, and without one from the heuristic."""
        experts, n, k = shape["experts"], shape["inter_dim"], shape["model_dim"]
        dtype, block = QUANTISATION[shape["dtype"]]
        sizes = (experts, 2 * n, k), (experts, k, n)
        return dict(self._optimal(*sizes, shape["top_k"], dtype, shape["tokens"], block_shape=block and list(block)))

    def heuristic(self, shape: Mapping[str, Any]) -> Config:
        dtype, block = QUANTISATION[shape["dtype"]]
        sizes = (shape[name] for name in ("tokens", "experts", "inter_dim", "model_dim", "top_k"))
        return dict(self._default(*sizes, dtype, block and list(block)))

    def keys(self, family: Mapping[str, Any]) -> list[int]:
        """The token counts in the family's file. Without a file, none."""
        dtype, block = QUANTISATION[family["dtype"]]
        return sorted(self._file(family["experts"], family["inter_dim"], dtype, *(block or (0, 0))) or ())
