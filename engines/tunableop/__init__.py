"""PyTorch's TunableOp: its untuned lists, its result files, and an op that runs its search."""
