# The layers of gpt-oss-20b and -120b on one GPU in vLLM 0.26, each against vLLM's own kernel. It needs that vLLM.
# `kernelpick accelerate` makes such a campaign for any model.
name: vllm-gpt-oss
budget: 10m
workloads:
  - {op: vllm.linear, shape: {n: 5120, k: 2880, bias: true, release: "0.26"}, tokens: &decode [1, 4, 16, 64, 128, 256]}
  - {op: vllm.linear, shape: {n: 2880, k: 4096, bias: true, release: "0.26"}, tokens: *decode}
  - {op: vllm.linear, shape: {n: 32, k: 2880, bias: true, release: "0.26"}, tokens: *decode}
  - {op: vllm.linear, shape: {n: 128, k: 2880, bias: true, release: "0.26"}, tokens: *decode}
  - {op: vllm.linear, shape: {n: 201088, k: 2880, release: "0.26"}, tokens: *decode}
  - op: vllm.mxfp4_experts
    shape: {model_dim: 2880, inter_dim: 2880, experts: 32, top_k: 4, release: "0.26"}
    tokens: &every [1, 4, 16, 64, 128, 256, 1024, 4096, 8192, 16384]
  - {op: vllm.mxfp4_experts, shape: {model_dim: 2880, inter_dim: 2880, experts: 128, top_k: 4, release: "0.26"}, tokens: *every}
  - {op: moe_route, shape: {experts: 32, top_k: 4, dtype: bf16}, tokens: *every}
  - {op: moe_route, shape: {experts: 128, top_k: 4, dtype: bf16}, tokens: *every}
  - {op: moe_stage1, shape: {model_dim: 2880, inter_dim: 2880, experts: 32, top_k: 4, activation: gpt_oss, layout: planes64}, tokens: *every}
  - {op: moe_stage1, shape: {model_dim: 2880, inter_dim: 2880, experts: 128, top_k: 4, activation: gpt_oss, layout: planes64}, tokens: *every}
  - {op: moe_stage2, shape: {model_dim: 2880, inter_dim: 2880, experts: 32, top_k: 4, deterministic: true, layout: planes64}, tokens: *every}
  - {op: moe_stage2, shape: {model_dim: 2880, inter_dim: 2880, experts: 128, top_k: 4, deterministic: true, layout: planes64}, tokens: *every}
