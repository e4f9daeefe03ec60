"""How the model is served, as far as its config does not say."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kernelpick.core.hardware.target import Target

# Engines capture graphs for batches of up to 512 requests, and prefill in chunks of some thousands of tokens.
DECODE_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
TOKENS = (*DECODE_TOKENS, 1024, 2048, 4096, 8192)
MAX_TOKENS = 65536
ENGINES = ("vllm", "aiter", "tunableop")
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}


@dataclass(frozen=True)
class Options:
    """The options of `kernelpick plan`. `tp`, `ep`, `dtype`, `dequantized` and `tokens` are for a model's config."""

    tp: int = 1
    ep: int = 1
    dtype: str | None = None
    dequantized: bool = False
    tokens: Sequence[int] = ()
    max_tokens: int = MAX_TOKENS
    engine: str | None = None
    target: Target | None = None

    def sizes(self, usual: Sequence[int]) -> list[int]:
        return [size for size in self.tokens or usual if size <= self.max_tokens]
