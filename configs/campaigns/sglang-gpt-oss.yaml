# The layers of gpt-oss-20b on one GPU in SGLang 0.5.17, each against SGLang's own kernel. It needs that SGLang.
# The experts' stages are those of `vllm-gpt-oss`.
name: sglang-gpt-oss
budget: 90s
workloads:
  - {op: sglang.linear, shape: {n: 5120, k: 2880, bias: true, release: 0.5.17}, tokens: &decode [1, 4, 16, 64, 128, 256], weight: 24}
  - {op: sglang.linear, shape: {n: 2880, k: 4096, bias: true, release: 0.5.17}, tokens: *decode, weight: 24}
  - {op: sglang.router, shape: {n: 32, k: 2880, bias: true, release: 0.5.17}, tokens: *decode, weight: 24}
  - {op: sglang.head, shape: {n: 201088, k: 2880, release: 0.5.17}, tokens: *decode}
  - op: sglang.mxfp4_experts
    shape: {model_dim: 2880, inter_dim: 2880, experts: 32, top_k: 4, release: 0.5.17}
    tokens: [1, 4, 16, 64, 128, 256, 1024, 4096, 8192]
