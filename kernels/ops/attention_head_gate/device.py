"""out[m, h, d] = attn[m, h, d] * sigmoid(gate[m, h]), in fp32."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import kernel, tl
from kernelpick.kernels.shared.pointwise.device import await_inputs, own_block


@kernel(do_not_specialize=["M"])
def gate_heads(
    Attn, Gate, Out, M, stride_am, stride_ah, stride_gm,
    H: tl.constexpr, D: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    m, h, inside = own_block(M, H, BLOCK_H)
    m, h, inside, d = m[:, None], h[:, None].to(tl.int64), inside[:, None], tl.arange(0, BLOCK_D)[None, :]
    await_inputs(EARLY)
    attn = tl.load(Attn + (m * stride_am + h * stride_ah) + d, mask=inside & (d < D), other=0.0).to(tl.float32)
    gate = tl.load(Gate + m * stride_gm + h, mask=inside, other=0.0).to(tl.float32)
    tl.store(Out + (m * H + h) * D + d, (attn * tl.sigmoid(gate)).to(Out.dtype.element_ty), mask=inside & (d < D))
