# The routers of Kimi-K3, DeepSeek-V3 and gpt-oss-120b, with and without the rounding through bf16.
name: routers
budget: 6m
workloads:
  - {op: router_projection, shape: {hidden: 7168, experts: 896}, tokens: &sizes [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]}
  - {op: router_projection, shape: {hidden: 7168, experts: 256}, tokens: *sizes}
  - {op: router_projection, shape: {hidden: 2880, experts: 128}, tokens: *sizes}
  - {op: router_projection, shape: {hidden: 7168, experts: 896, round_to_bf16: false}, tokens: *sizes}
  - {op: router_projection, shape: {hidden: 7168, experts: 256, round_to_bf16: false}, tokens: *sizes}
  - {op: router_projection, shape: {hidden: 2880, experts: 128, round_to_bf16: false}, tokens: *sizes}
