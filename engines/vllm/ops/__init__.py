"""vLLM's layers as ops. In each, vLLM's own kernel is the incumbent, so a winner is one that beat it."""
