"""vLLM: its plugin, its kernels and its files."""
