# The seven head shapes that AITER tunes its gated delta net for, with each dtype of state.
name: gated-delta-net
budget: 5m
workloads:
  - {op: gdn_decode, shape: {key_heads: 2, value_heads: 8, state_dtype: fp32}, tokens: &batches [1, 2, 4, 8, 16, 32, 64, 128]}
  - {op: gdn_decode, shape: {key_heads: 4, value_heads: 8, state_dtype: fp32}, tokens: *batches}
  - {op: gdn_decode, shape: {key_heads: 4, value_heads: 16, state_dtype: fp32}, tokens: *batches}
  - {op: gdn_decode, shape: {key_heads: 8, value_heads: 16, state_dtype: fp32}, tokens: *batches}
  - {op: gdn_decode, shape: {key_heads: 8, value_heads: 32, state_dtype: fp32}, tokens: *batches}
  - {op: gdn_decode, shape: {key_heads: 16, value_heads: 32, state_dtype: fp32}, tokens: *batches}
  - {op: gdn_decode, shape: {key_heads: 16, value_heads: 64, state_dtype: fp32}, tokens: *batches}
  - {op: gdn_decode, shape: {key_heads: 2, value_heads: 8, state_dtype: bf16}, tokens: *batches}
  - {op: gdn_decode, shape: {key_heads: 4, value_heads: 8, state_dtype: bf16}, tokens: *batches}
  - {op: gdn_decode, shape: {key_heads: 4, value_heads: 16, state_dtype: bf16}, tokens: *batches}
  - {op: gdn_decode, shape: {key_heads: 8, value_heads: 16, state_dtype: bf16}, tokens: *batches}
  - {op: gdn_decode, shape: {key_heads: 8, value_heads: 32, state_dtype: bf16}, tokens: *batches}
  - {op: gdn_decode, shape: {key_heads: 16, value_heads: 32, state_dtype: bf16}, tokens: *batches}
  - {op: gdn_decode, shape: {key_heads: 16, value_heads: 64, state_dtype: bf16}, tokens: *batches}
