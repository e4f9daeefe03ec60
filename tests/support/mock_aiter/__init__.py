"""A stand-in for AITER: its signatures and the layouts that it assumes, with the mathematics in PyTorch.

Tests link this folder as `aiter`. Where AITER would silently misread an argument, this raises.
"""

import enum

ActivationType = enum.Enum("ActivationType", ["Silu", "Swiglu", "Situv2"])
QuantType = enum.Enum("QuantType", ["No", "per_1x32"])
