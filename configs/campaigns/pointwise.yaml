# The ops that only stream memory, at common widths.
name: pointwise
budget: 3m
workloads:
  - {op: clamped_swiglu, shape: {width: 3072}, tokens: &sizes [1, 16, 128, 1024, 4096]}
  - {op: clamped_swiglu, shape: {width: 2880, activation: gpt_oss}, tokens: [1, 16, 128]}
  - {op: attention_head_gate, shape: {heads: 64, head_dim: 128}, tokens: *sizes}
  - {op: attention_head_gate, shape: {heads: 96, head_dim: 128}, tokens: *sizes}
  - {op: pack_query, shape: {heads: 32, kv_heads: 8, head_dim: 128}, tokens: *sizes}
  - {op: unpack_query, shape: {heads: 32, kv_heads: 8, head_dim: 128}, tokens: *sizes}
