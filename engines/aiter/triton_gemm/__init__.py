"""AITER's Triton GEMM for block-scaled FP8, as an op whose winners become its JSON files."""
