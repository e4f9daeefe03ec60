import torch

tilings = []


def get_default_kwargs(
    dtype_str, state_dtype_str, batch_size, seq_length, num_k_heads, num_v_heads, head_k_dim, head_v_dim
):
    return {"NUM_BLOCKS_PER_V_DIM": 1, "NUM_WARPS": 4, "WARP_THREADS_K": 8}


def build(state, NUM_BLOCKS_PER_V_DIM, NUM_WARPS, WARP_THREADS_K):
    assert state.shape[3] % (WARP_THREADS_K * 16 // state.element_size()) == 0
    assert state.shape[2] % (NUM_BLOCKS_PER_V_DIM * NUM_WARPS * 64 // WARP_THREADS_K) == 0
    tilings.append((NUM_BLOCKS_PER_V_DIM, NUM_WARPS, WARP_THREADS_K))


def flydsl_gdr_decode(
    query, key, value, a, b, dt_bias, A_log, indices, state, out, use_qk_l2norm, need_shuffle_state,
    stream=None, read_indices=None, write_indices=None,
):  # fmt: skip
    assert {t.dtype for t in (key, value, a, b, dt_bias, out)} == {query.dtype}
    assert read_indices.dtype == write_indices.dtype == torch.int32
    assert state.stride(3) == 1 and out.is_contiguous() and not need_shuffle_state
    (requests, steps, key_heads, key_dim), (heads, value_dim) = query.shape, value.shape[2:]
    sizes = requests, steps, key_heads, heads, key_dim, value_dim
    build(state, **get_default_kwargs(str(query.dtype), str(state.dtype), *sizes))
    q, k = (t.float().repeat_interleave(heads // key_heads, 2) for t in (query, key))
    if use_qk_l2norm:
        q, k = (t / (t.square().sum(3, keepdim=True) + 1e-6).sqrt() for t in (q, k))
    decay = (-A_log.float().exp() * torch.nn.functional.softplus(a.float() + dt_bias.float())).exp()
    for i, (read, write) in enumerate(zip(read_indices.tolist(), write_indices.tolist(), strict=True)):
        if min(read, write) < 0:
            if getattr(flydsl_gdr_decode, "zeroes_invalid_output", False):
                out[i] = 0
            continue
        s = state[read].float()  # A slot past the pool raises here, where a GPU would fault.
        for t in range(steps):
            s = s * decay[i, t, :, None, None]
            delta = b[i, t, :, None].float().sigmoid() * (value[i, t] - (s @ k[i, t, :, :, None])[..., 0])
            s = s + delta[..., None] * k[i, t, :, None]
            out[i, t] = (s @ q[i, t, :, :, None])[..., 0] * key_dim**-0.5
        state[write] = s
