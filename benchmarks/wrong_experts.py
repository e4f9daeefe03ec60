"""A planted fault: as vLLM's `worker_extension_cls`, this sends each token of the plugin's to the wrong experts."""

from kernelpick.engines.vllm.driver.worker import Extension
from kernelpick.engines.vllm.layers import experts

__all__ = ["Extension"]

_right = experts.run_experts
experts.run_experts = lambda layer, x, logits: _right(layer, x, logits.roll(1, -1))
