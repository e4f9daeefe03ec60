"""out[m, n] = activation(gate[m, n], up[m, n]), in fp32."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import kernel, tl
from kernelpick.kernels.shared.activation.device import activate
from kernelpick.kernels.shared.pointwise.device import await_inputs, own_block


@kernel(do_not_specialize=["M"])
def activate_block(
    Gate, Up, Out, M, stride_gate, stride_up, limit,
    N: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    m, n, mask = own_block(M, N, BLOCK)
    await_inputs(EARLY)
    gate = tl.load(Gate + m * stride_gate + n, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(Up + m * stride_up + n, mask=mask, other=0.0).to(tl.float32)
    tl.store(Out + m * N + n, activate(gate, up, limit, ACTIVATION).to(Out.dtype.element_ty), mask=mask)
