"""What one start of an engine is asked to do, and what it found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

DRIVERS = {
    "vllm": "kernelpick.engines.vllm.driver.engine:VllmEngine",
    "sglang": "kernelpick.engines.sglang.driver.engine:SglangEngine",
}
# Room for the tokens that are decoded after the longest prompt.
MAX_NEW_TOKENS = 128


@dataclass(frozen=True)
class EngineJob:
    """`requests` are the decode sizes, `context` is the long prompt's length, and `options` go to the engine."""

    engine: str
    model: str
    requests: list[int]
    context: int
    options: dict[str, Any]
    tp: int = 1
    random_weights: bool = False
    layers: int | None = None


@dataclass
class Measurement:
    """Saved as it grows, so that an engine that dies late loses only what was still to come.

    Attributes:
        times_ms: For each case, a step's time in each repeat.
        logprobs: For each path, the same fixed tokens' log-probabilities. A decode path has the first of the
            prefill's, and the long prompt its own.
        profiles: For each case, `busy_ms` and `launches` a step, the usual `pause_us` between two, and the `kernels`
            that took longest.
        experts: `total`, `top_k`, and how many of them each decode size `touched`.
    """

    description: dict[str, Any] = field(default_factory=dict)
    times_ms: dict[str, list[float]] = field(default_factory=dict)
    logprobs: dict[str, list[float]] = field(default_factory=dict)
    profiles: dict[str, dict[str, Any]] = field(default_factory=dict)
    experts: dict[str, Any] | None = None
    start_s: float = 0.0
    fraction: float = 0.0
    doing: str = "starting"
    complete: bool = False
    error: str | None = None
    bad_input: bool = False
