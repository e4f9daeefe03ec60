"""packed[j, t, g, d] = q[t, j * G + g, d], with zeros where g or d is padding; or the same copy the other way."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import kernel, tl
from kernelpick.kernels.shared.pointwise.device import await_inputs, own_block


@kernel(do_not_specialize=["T"])
def swap_heads(
    Q, Packed, T, stride_qt, stride_qh,
    G: tl.constexpr, D: tl.constexpr, PADDED_G: tl.constexpr, PADDED_D: tl.constexpr, KV: tl.constexpr,
    UNPACK: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    t, head, inside = own_block(T, KV * PADDED_G, BLOCK_H)
    t, inside, d = t[:, None], inside[:, None], tl.arange(0, BLOCK_D)[None, :]
    j, g = (head // PADDED_G).to(tl.int64)[:, None], (head % PADDED_G)[:, None]
    q_ptrs = Q + (t * stride_qt + (j * G + g) * stride_qh) + d
    packed_ptrs = Packed + ((j * T + t) * PADDED_G + g) * PADDED_D + d
    in_q = inside & (g < G) & (d < D)
    await_inputs(EARLY)
    if UNPACK:
        tl.store(q_ptrs, tl.load(packed_ptrs, mask=in_q), mask=in_q)
    else:
        tl.store(packed_ptrs, tl.load(q_ptrs, mask=in_q, other=0), mask=inside & (d < PADDED_D))
