# Llama-3.1-70B's attention projections on one of eight GPUs: the fused query, key and value, and the output.
name: llama-70b-tp8
budget: 2m
workloads:
  - {op: gemm, shape: {n: 1280, k: 8192}, tokens: &sizes [1, 16, 32, 64, 128, 256, 512, 1024]}
  - {op: gemm, shape: {n: 8192, k: 1024}, tokens: *sizes}
