# Kimi-K3's experts at decode, on one of 8 GPUs, in each layout that suits it. The router is in `routers`.
name: kimi-k3-tp8
budget: 10m
workloads:
  - op: moe_stage1
    shape: {model_dim: 3584, inter_dim: 384, experts: 896, top_k: 16, activation: situ}
    tokens: &sizes [1, 2, 4, 8, 16, 32, 64, 128]
  - {op: moe_stage2, shape: {model_dim: 3584, inter_dim: 384, experts: 896, top_k: 16}, tokens: *sizes}
  - {op: moe_sort, shape: {experts: 896, top_k: 16}, tokens: *sizes}
