"""The gated activations, in fp32."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import device_function, tl


@device_function
def activate(gate, up, limit, ACTIVATION: tl.constexpr):
    if ACTIVATION == "situ":
        result = 4 * _tanh(gate / 4) * tl.sigmoid(gate) * (25 * _tanh(up / 25))
    elif ACTIVATION == "silu":
        result = gate * tl.sigmoid(gate) * up
    else:
        # A comparison with NaN is false, so NaN passes through these clamps, as it does through PyTorch's.
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        if ACTIVATION == "step3":
            gate = gate * tl.sigmoid(gate)
            result = tl.where(gate > limit, limit, gate) * up
        else:
            gate = tl.where(gate > limit, limit, gate)
            result = gate * tl.sigmoid(1.702 * gate) * (up + 1)
    return result


@device_function
def _tanh(x):
    # Near zero the difference of sigmoids cancels, and two terms of the series are exact to fp32.
    return tl.where(tl.abs(x) < 0.03, x - x * x * x / 3, 2 * tl.sigmoid(2 * x) - 1)
