# The sigmoid routing of Kimi-K3, DeepSeek-V3 and Step-3. Their projections are in `routers`.
name: routing
budget: 3m
workloads:
  - {op: router_topk, shape: {experts: 896, top_k: 16}, tokens: &sizes [1, 8, 32, 128, 512]}
  - {op: router_topk, shape: {experts: 256, top_k: 8, groups: 8, top_groups: 4}, tokens: *sizes}
  - {op: router_topk, shape: {experts: 288, top_k: 8}, tokens: *sizes}
  - {op: router_scores, shape: {experts: 896}, tokens: [1, 16, 128, 1024, 4096]}
  - {op: router_scores, shape: {experts: 256}, tokens: [1, 16, 128]}
  - {op: router_scores, shape: {experts: 288}, tokens: [1, 16, 128]}
