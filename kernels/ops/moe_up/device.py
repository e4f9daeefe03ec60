"""Around the experts' plain products: a row of x for each pair before them, and the activation after them."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import kernel, tl


@kernel()
def spread_rows(X, Rows, K: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr) -> None:
    pair, off_k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Rows + pair * K + off_k, tl.load(X + pair // TOP_K * K + off_k, mask=off_k < K), mask=off_k < K)


@kernel()
def activate_rows(
    Products, Ids, Out, limit,
    E: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pair, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(Ids + pair)
    # Nothing wrote the products of a padding slot. They read as zeros, which both activations keep.
    mask = (columns < WIDTH) & (expert >= 0) & (expert < E)
    if GATED:
        gates = Products + pair * (2 * WIDTH) + (2 * columns if INTERLEAVED else columns)
        gate = tl.load(gates, mask=mask, other=0.0)
        up = tl.load(gates + (1 if INTERLEAVED else WIDTH), mask=mask, other=0.0)
        # A comparison with NaN is false, so NaN passes through these clamps, as it does through PyTorch's.
        gate = tl.where(gate > limit, limit, gate)
        result = gate * tl.sigmoid(gate) * tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    else:
        up = tl.load(Products + pair * WIDTH + columns, mask=mask, other=0.0)
        result = tl.where(up < 0, 0.0, up * up)
    tl.store(Out + pair * WIDTH + columns, result.to(tl.bfloat16), mask=columns < WIDTH)
