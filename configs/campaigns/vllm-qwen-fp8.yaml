# Qwen3-32B and Qwen3.5-35B-A3B in FP8 on one H100 in vLLM 0.26, each layer against vLLM's own kernel, and the latter's
# experts in bf16 too. It needs that vLLM with DeepGEMM, without FlashInfer, and VLLM_USE_DEEP_GEMM unset.
name: vllm-qwen-fp8
budget: 10m
workloads:
  - &linear
    op: vllm.fp8_linear
    shape: {n: 10240, k: 5120, x_scale: given, kernel: deepgemm, release: "0.26"}
    tokens: &decode [1, 4, 16, 64, 128, 256]
    weight: 64
    # Around `fp8-linear`'s winners up to 16 tokens. Its winners at 128 lie outside, so a wider search may gain.
    space:
      block_m: [1, 4, 16, 64, 128]
      group_m: [1]
      split_k: [1, 2, 3, 4]
      num_stages: [1, 3, 4, 6]
      prefetch: [0, 512]
      early_launch: [true]
      overlap: [true]
  - {<<: *linear, shape: {n: 5120, k: 8192, x_scale: pow2, kernel: deepgemm, release: "0.26"}}
  - {<<: *linear, shape: {n: 51200, k: 5120, x_scale: given, kernel: deepgemm, release: "0.26"}}
  - {<<: *linear, shape: {n: 5120, k: 25600, x_scale: given, kernel: deepgemm, release: "0.26"}}
  - {<<: *linear, shape: {n: 12288, k: 2048, x_scale: pow2, kernel: deepgemm, release: "0.26"}, weight: 30}
  - {<<: *linear, shape: {n: 9216, k: 2048, x_scale: pow2, kernel: deepgemm, release: "0.26"}, weight: 10}
  - {<<: *linear, shape: {n: 2048, k: 4096, x_scale: pow2, kernel: deepgemm, release: "0.26"}, weight: 40}
  - {<<: *linear, shape: {n: 1024, k: 2048, x_scale: pow2, kernel: deepgemm, release: "0.26"}, weight: 40}
  - {<<: *linear, shape: {n: 2048, k: 512, x_scale: pow2, kernel: deepgemm, release: "0.26"}, weight: 40}
  - {op: vllm.linear, shape: {n: 151936, k: 5120, release: "0.26"}, tokens: *decode}
  - {op: vllm.linear, shape: {n: 248320, k: 2048, release: "0.26"}, tokens: *decode}
  - {op: vllm.linear, shape: {n: 256, k: 2048, release: "0.26"}, tokens: *decode, weight: 40}
  - {op: vllm.linear, shape: {n: 64, k: 2048, release: "0.26"}, tokens: *decode, weight: 30}
  - {op: vllm.linear, shape: {n: 1, k: 2048, release: "0.26"}, tokens: *decode, weight: 40}
  - {op: vllm.gdn_decode, shape: {key_heads: 16, value_heads: 32, state_dtype: fp32, release: "0.26"}, tokens: *decode, weight: 30}
  - {op: moe_route, shape: {experts: 256, top_k: 8, dtype: bf16}, tokens: *decode, weight: 40}
  - {op: moe_gate_up, shape: &bf16 {model_dim: 2048, inter_dim: 512, experts: 256, top_k: 8}, tokens: *decode, weight: 40}
  - {op: moe_down, shape: *bf16, tokens: *decode, weight: 40}
  - {op: vllm.experts, shape: {<<: *bf16, softmax_topk: true, release: "0.26"}, tokens: *decode}
  - {op: moe_gate_up, shape: &fp8 {<<: *bf16, dtype: e4m3fn, x_scale: pow2}, tokens: *decode, weight: 40}
  - {op: moe_down, shape: *fp8, tokens: *decode, weight: 40}
  - {op: vllm.experts, shape: {<<: *fp8, softmax_topk: true, release: "0.26"}, tokens: *decode}
