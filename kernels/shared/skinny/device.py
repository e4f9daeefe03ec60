"""out[m, n] = sum over k of x[m, k] * w[n, k], plus bias[n], where reading the weights is all the work."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import device_function, kernel, tl
from kernelpick.kernels.shared.pointwise.device import await_inputs


@kernel(do_not_specialize=["round_to_bf16"])
def project_rows(
    X, W, Bias, Out, stride_xm, stride_wn, round_to_bf16,
    N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, IN_FLIGHT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    first, m = tl.program_id(0).to(tl.int64) * ROWS, tl.program_id(1).to(tl.int64)
    off_n, off_k = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_K)[None, :]
    mask_n = tl.full((ROWS, 1), True, tl.int1) if N % ROWS == 0 else first + off_n < N
    x_row, w_rows = X + m * stride_xm, W + first * stride_wn
    # A lane loads 8 adjacent values, 16 bytes, and sums them at once: one accumulator a load, not eight.
    acc = tl.zeros((ROWS, BLOCK_K // 8), tl.float32)
    await_inputs(EARLY)
    bias = _bias(Bias, first + off_n, mask_n)
    for start in tl.range(0, K, BLOCK_K * IN_FLIGHT):
        for tile in tl.static_range(IN_FLIGHT):
            k = start + tile * BLOCK_K + off_k
            mask_k = tl.full((1, BLOCK_K), True, tl.int1) if K % (BLOCK_K * IN_FLIGHT) == 0 else k < K
            w = tl.load(w_rows + (off_n * stride_wn + k), mask=mask_n & mask_k, other=0.0)
            x = tl.load(x_row + k, mask=mask_k, other=0.0)
            acc += tl.sum(tl.reshape(w.to(tl.float32) * x.to(tl.float32), (ROWS, BLOCK_K // 8, 8)), axis=2)
    _store(Out + (m * N + first) + off_n, tl.sum(acc, axis=1, keep_dims=True) + bias, mask_n, round_to_bf16)


@kernel(do_not_specialize=["M", "round_to_bf16"])
def project_slices(
    X, W, Bias, Out, M, stride_xm, stride_wn, round_to_bf16,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    first_n, first_m = tl.program_id(0).to(tl.int64) * BLOCK_N, tl.program_id(1).to(tl.int64) * BLOCK_M
    off_m, off_n = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    mask_m = off_m < (M - first_m).to(tl.int32)
    mask_n = tl.full((BLOCK_N,), True, tl.int1) if N % BLOCK_N == 0 else first_n + off_n < N
    # Triton gives each batch of a batched dot to its own wave. So the slices of K need no second launch to be summed.
    off_k = tl.arange(0, SLICES)[:, None, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
    x_ptrs = X + first_m * stride_xm + (off_m[None, :, None] * stride_xm + off_k)
    w_ptrs = W + first_n * stride_wn + (off_n[None, :, None] * stride_wn + off_k)
    acc = tl.zeros((SLICES, BLOCK_M, BLOCK_N), tl.float32)
    await_inputs(EARLY)
    bias = _bias(Bias, first_n + off_n, mask_n)
    for start in range(0, K, SLICES * BLOCK_K):
        mask_k = tl.full((SLICES, 1, BLOCK_K), True, tl.int1) if K % (SLICES * BLOCK_K) == 0 else off_k < K - start
        x = tl.load(x_ptrs, mask=mask_m[None, :, None] & mask_k, other=0.0)
        w = tl.load(w_ptrs, mask=mask_n[None, :, None] & mask_k, other=0.0)
        acc = tl.dot(x, tl.permute(w, (0, 2, 1)), acc)
        x_ptrs += SLICES * BLOCK_K
        w_ptrs += SLICES * BLOCK_K
    out_ptrs = Out + (first_m * N + first_n) + (off_m[:, None] * N + off_n[None, :])
    _store(out_ptrs, tl.sum(acc, axis=0) + bias[None, :], mask_m[:, None] & mask_n[None, :], round_to_bf16)


@device_function
def _bias(Bias, columns, mask):
    bias = tl.zeros(columns.shape, tl.float32)
    if Bias is not None:
        bias = tl.load(Bias + columns, mask=mask, other=0.0).to(tl.float32)
    return bias


@device_function
def _store(out_ptrs, sums, mask, round_to_bf16):
    sums = tl.where(round_to_bf16, sums.to(tl.bfloat16).to(tl.float32), sums)
    tl.store(out_ptrs, sums.to(out_ptrs.dtype.element_ty), mask=mask)
