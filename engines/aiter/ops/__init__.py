"""One op for each of AITER's tables. Its variants are the kernels that a row can name."""
