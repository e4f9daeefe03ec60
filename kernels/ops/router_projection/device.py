"""logits[m, e] = sum over d of x[m, d] * w[e, d], for so few tokens that reading the weights is all the work."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import kernel, tl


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


@kernel(do_not_specialize=["M", "round_to_bf16"])
def project_slices(
    X, W, Out, M, stride_xm, stride_we, round_to_bf16,
    E: tl.constexpr, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:  # fmt: skip
    first_e, first_m = tl.program_id(0).to(tl.int64) * BLOCK_N, tl.program_id(1).to(tl.int64) * BLOCK_M
    off_m, off_e = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    mask_m = off_m < (M - first_m).to(tl.int32)
    mask_e = tl.full((BLOCK_N,), True, tl.int1) if E % BLOCK_N == 0 else first_e + off_e < E
    # Triton gives each batch of a batched dot to its own wave. So the slices of K need no second launch to be summed.
    off_k = tl.arange(0, SLICES)[:, None, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
    x_ptrs = X + first_m * stride_xm + (off_m[None, :, None] * stride_xm + off_k)
    w_ptrs = W + first_e * stride_we + (off_e[None, :, None] * stride_we + off_k)
    acc = tl.zeros((SLICES, BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, D, SLICES * BLOCK_K):
        mask_k = tl.full((SLICES, 1, BLOCK_K), True, tl.int1) if D % (SLICES * BLOCK_K) == 0 else off_k < D - start
        x = tl.load(x_ptrs, mask=mask_m[None, :, None] & mask_k, other=0.0)
        w = tl.load(w_ptrs, mask=mask_e[None, :, None] & mask_k, other=0.0)
        acc = tl.dot(x, tl.permute(w, (0, 2, 1)), acc)
        x_ptrs += SLICES * BLOCK_K
        w_ptrs += SLICES * BLOCK_K
    logits = tl.sum(acc, axis=0)
    logits = tl.where(round_to_bf16, logits.to(tl.bfloat16).to(tl.float32), logits)
    out_ptrs = Out + (first_m * E + first_e) + (off_m[:, None] * E + off_e[None, :])
    tl.store(out_ptrs, logits, mask=mask_m[:, None] & mask_e[None, :])
