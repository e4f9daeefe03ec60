# Qwen3.5-35B-A3B in FP8 on one H100 in SGLang 0.5.17, each layer against SGLang's own kernel. It needs that SGLang.
name: sglang-qwen-fp8
budget: 160s
workloads:
  - &linear
    op: sglang.fp8_linear
    shape: &deepgemm {n: 12288, k: 2048, kernel: deepgemm, release: 0.5.17}
    tokens: &decode [1, 4, 16, 64, 128, 256]
    weight: 30
  - {<<: *linear, shape: {<<: *deepgemm, n: 9216}, weight: 10}
  - {<<: *linear, shape: {<<: *deepgemm, n: 2048, k: 4096}, weight: 40}
  - {<<: *linear, shape: {<<: *deepgemm, n: 1024}, weight: 40}
  - {<<: *linear, shape: {<<: *deepgemm, n: 2048, k: 512}, weight: 40}
  - {op: sglang.head, shape: {n: 248320, k: 2048, release: 0.5.17}, tokens: *decode}
  - {op: sglang.linear, shape: {n: 256, k: 2048, release: 0.5.17}, tokens: *decode, weight: 40}
  - {op: sglang.linear, shape: {n: 64, k: 2048, release: 0.5.17}, tokens: *decode, weight: 30}
  - {op: sglang.gdn_decode, shape: {key_heads: 16, value_heads: 32, state_dtype: fp32, release: 0.5.17}, tokens: [1, 4, 16, 64, 128], weight: 30}
  - {op: softmax_topk, shape: &routing {experts: 256, top_k: 8, dtype: bf16}, tokens: *decode, weight: 40}
  - {op: sglang.topk, shape: {<<: *routing, release: 0.5.17}, tokens: *decode}
  - {op: moe_sort, shape: {experts: 256, top_k: 8}, tokens: *decode, weight: 40}
  - {op: moe_gate_up, shape: &fp8 {model_dim: 2048, inter_dim: 512, experts: 256, top_k: 8, dtype: e4m3fn}, tokens: *decode, weight: 40}
  - {op: moe_down, shape: *fp8, tokens: *decode, weight: 40}
  - {op: sglang.experts, shape: {<<: *fp8, release: 0.5.17}, tokens: *decode}
