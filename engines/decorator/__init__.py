"""`autotune`, which takes the place of `@triton.autotune`, and `tunable`, which makes its kernel an op."""
