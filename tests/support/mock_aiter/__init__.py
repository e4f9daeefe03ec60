"""Two of AITER's FlyDSL kernels, with the mathematics in PyTorch. `real_aiter` is for everything else.

Tests link this folder as `aiter`. Where AITER would silently misread an argument, this raises.
"""
