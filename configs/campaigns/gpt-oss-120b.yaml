# The mixture of experts of gpt-oss-120b on one GPU, in each layout that suits it. The router is in `routers`.
name: gpt-oss-120b
budget: 10m
workloads:
  - op: moe_stage1
    shape: {model_dim: 2880, inter_dim: 2880, experts: 128, top_k: 4, activation: gpt_oss}
    tokens: &sizes [1, 2, 4, 8, 16, 32, 64, 128, 512, 2048]
  - {op: moe_stage2, shape: {model_dim: 2880, inter_dim: 2880, experts: 128, top_k: 4}, tokens: *sizes}
  - {op: moe_sort, shape: {experts: 128, top_k: 4}, tokens: *sizes}
  - {op: softmax_topk, shape: {experts: 128, top_k: 4}, tokens: *sizes}
