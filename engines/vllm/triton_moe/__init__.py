"""vLLM's own fused-MoE Triton kernel: tuning it, and giving vLLM the winners."""
