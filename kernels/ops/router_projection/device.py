"""logits[m, e] = sum over d of x[m, d] * w[e, d], with no matrix unit: for a few tokens the weights' read is all."""

from __future__ import annotations

from kernelpick.kernels.launch import kernel, tl


@kernel(do_not_specialize=["round_to_bf16"])
def project_rows(
    X, W, Out, stride_xm, stride_we, round_to_bf16,
    E: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, IN_FLIGHT: tl.constexpr,
) -> None:  # fmt: skip
    first, m = tl.program_id(0).to(tl.int64) * ROWS, tl.program_id(1).to(tl.int64)
    off_e, off_k = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_K)[None, :]
    mask_e = tl.full((ROWS, 1), True, tl.int1) if E % ROWS == 0 else first + off_e < E
    x_row, w_rows = X + m * stride_xm, W + first * stride_we
    # A lane loads 8 adjacent values, 16 bytes, and sums them at once: one accumulator a load, not eight.
    acc = tl.zeros((ROWS, BLOCK_K // 8), tl.float32)
    for start in tl.range(0, D, BLOCK_K * IN_FLIGHT):
        for tile in tl.static_range(IN_FLIGHT):
            k = start + tile * BLOCK_K + off_k
            mask_k = tl.full((1, BLOCK_K), True, tl.int1) if D % (BLOCK_K * IN_FLIGHT) == 0 else k < D
            w = tl.load(w_rows + (off_e * stride_we + k), mask=mask_e & mask_k, other=0.0)
            x = tl.load(x_row + k, mask=mask_k, other=0.0)
            acc += tl.sum(tl.reshape(w.to(tl.float32) * x.to(tl.float32), (ROWS, BLOCK_K // 8, 8)), axis=2)
    logits = tl.sum(acc, axis=1, keep_dims=True)
    logits = tl.where(round_to_bf16, logits.to(tl.bfloat16).to(tl.float32), logits)
    tl.store(Out + (m * E + first) + off_e, logits, mask=mask_e)
