# Kimi-K3's router at decode sizes. It runs on any GPU, or on the CPU.
name: quickstart
budget: 30s
workloads:
  - op: router_projection
    shape: {hidden: 7168, experts: 896}
    tokens: [1, 8, 16]
