"""The grouped product of tokens with their experts' MXFP4 weights, shared by the two stages of a mixture of experts."""
