"""Driving a real vLLM for a comparison, through its own hooks."""

RANDOM_WEIGHTS = "kernelpick_random"  # A load format, which each worker registers.
