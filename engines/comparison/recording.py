"""The steps in which an engine's Triton launches are recorded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kernelpick.engines.comparison.engine import Engine
from kernelpick.engines.comparison.measuring import prompts_for

# Attention's time depends on lengths that no lookup can see, so decodes get a context of a usual length.
_DECODE_CONTEXT = 1024
_LEAST_PREFILL, _DECODE_STEPS = 16, 4


def record_steps(engine: Engine, requests: Sequence[int], variables: Mapping[str, str]) -> None:
    with engine.recording(variables):
        # Each is odd but the first, so that no tile divides it, and near enough to the next to share a winner.
        length = engine.context
        while length >= _LEAST_PREFILL:
            engine.generate(prompts_for(engine, 1, length, "record"), 1)
            length = -(-length // 4) | 1
        # The first requests decode while the others are prefilled, which gives mixed batches too.
        length = min(_DECODE_CONTEXT, engine.context // 2)
        for size in requests:
            steps = min(size * length // engine.context + _DECODE_STEPS, length)
            engine.generate(prompts_for(engine, size, length, "record"), steps)
