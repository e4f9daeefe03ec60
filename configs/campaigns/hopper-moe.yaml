# The benchmark's 3072 x 3072, and gpt-oss-120b with skewed routing or without atomics, in the layout that wins on an H100.
name: hopper-moe
budget: 5m
workloads:
  - op: moe_stage2
    shape: {model_dim: 3072, inter_dim: 3072, experts: 128, top_k: 4, layout: planes64}
    tokens: [1, 2, 4, 8, 16, 32, 64, 128, 1024, 4096]
  - op: moe_stage1
    shape: {model_dim: 2880, inter_dim: 2880, experts: 128, top_k: 4, activation: gpt_oss, layout: planes64, routing: skewed}
    tokens: &decode [1, 4, 16, 64, 128]
  - op: moe_stage2
    shape: {model_dim: 2880, inter_dim: 2880, experts: 128, top_k: 4, layout: planes64, routing: skewed}
    tokens: *decode
  - op: moe_stage2
    shape: {model_dim: 2880, inter_dim: 2880, experts: 128, top_k: 4, layout: planes64, deterministic: true}
    tokens: *decode
