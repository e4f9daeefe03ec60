"""scores[m, e] = sigmoid(logits[m, e]) + bias[e], in fp32."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import kernel, tl
from kernelpick.kernels.shared.pointwise.device import await_inputs, own_block


@kernel(do_not_specialize=["M"])
def score_block(Logits, Bias, Out, M, stride_m, E: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr) -> None:
    m, e, mask = own_block(M, E, BLOCK)
    await_inputs(EARLY)
    scores = tl.sigmoid(tl.load(Logits + m * stride_m + e, mask=mask, other=0.0).to(tl.float32))
    if Bias is not None:
        scores += tl.load(Bias + e).to(tl.float32)
    tl.store(Out + m * E + e, tl.where(scores == scores, scores, -float("inf")), mask=mask)
