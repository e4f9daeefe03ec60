"""The name and the shape of `vllm.triton_moe`. It needs neither torch nor vLLM.

All sizes are one rank's: `experts` is vLLM's E and `inter_dim` its N. Under expert parallelism `expert_ranks` ranks
hold `experts` each, and a token's `top_k` are drawn from all of them. `fp8_block` has a scale for each 128 x 128.
"""

from __future__ import annotations

from kernelpick.core.spec.fields import Field

NAME = "vllm.triton_moe"
FIELDS = [
    Field("model_dim"),
    Field("inter_dim"),
    Field("experts"),
    Field("top_k"),
    Field("dtype", default="bf16", choices=["bf16", "fp8_block"]),
    Field("expert_ranks", default=1),
    Field("routing", default="uniform", choices=["uniform", "skewed"]),
]
SCALE_BLOCK = 128
REQUIRES = (
    "top_k <= experts * expert_ranks and experts * expert_ranks <= 65536"
    f" and (dtype == 'bf16' or (model_dim % {SCALE_BLOCK} == 0 and inter_dim % {SCALE_BLOCK} == 0))"
)
# The token counts of the files that vLLM ships.
TOKENS = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096]
