# Llama-3.1-70B's fused query, key and value projection, on one of eight GPUs.
name: llama-70b-tp8
budget: 1m
workloads:
  - {op: gemm, shape: {n: 1280, k: 8192}, tokens: [1, 16, 32, 64, 128, 256, 512, 1024]}
