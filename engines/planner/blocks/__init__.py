"""The calls that each kind of block makes on one rank, from its sizes. Projections are fused and split as in vLLM."""
