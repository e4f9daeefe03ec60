"""In a child with real vLLM: small calls of the launchers whose kernels have shipped declarations."""

import importlib
from types import SimpleNamespace
from unittest import mock

import torch
import triton.language as tl
from triton.runtime.interpreter import GridExecutor

DTYPE = torch.float16


def _launcher(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"vllm.{module}"), name)


def _normal(*size, dtype=DTYPE):
    return torch.randn(size, dtype=torch.float32, generator=torch.Generator().manual_seed(sum(size))).to(dtype)


def _numbers(*values):
    return torch.tensor(values, dtype=torch.int32)


def _tables():
    return torch.randperm(16, generator=torch.Generator().manual_seed(0)).int().view(2, 8)


def unified_attention(rows=23):
    out, one = torch.zeros(rows, 6, 16, dtype=DTYPE), torch.ones(2, 2, dtype=torch.float32)
    _launcher("v1.attention.ops.triton_unified_attention.unified_attention")(
        _normal(rows, 6, 16), _normal(16, 16, 2, 16), _normal(16, 16, 2, 16).flip(0), out, _numbers(0, rows - 2, rows),
        rows - 2, _numbers(70, 21), 70, 0.25, True, (23, 0), _tables(), 0, None, one, one,
    )  # fmt: skip
    return out


def paged_and_prefix_attention():
    # The launcher imports this, which asks the device for its architecture.
    with mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(gcnArchName="gfx1030")):
        importlib.import_module("vllm.platforms.rocm")
    one, query = torch.ones(1), _normal(38, 2, 16)
    _launcher("v1.attention.ops.chunked_prefill_paged_decode.chunked_prefill_paged_decode")(
        query, _normal(38, 1, 16), _normal(38, 1, 16).flip(0), torch.zeros_like(query), "auto",
        _normal(16, 1, 2, 16, 8), _normal(16, 1, 16, 16), _tables(), _numbers(0, 37, 38), _numbers(60, 70), 70, 37, one,
        one,
    )  # fmt: skip


def latent_attention():
    keys = _normal(16, 16, 1, 32)
    _launcher("v1.attention.ops.triton_decode_attention.decode_attention_fwd")(
        _normal(2, 40, 32), keys, keys, _normal(2, 40, 32), _normal(2, 40), _tables(), _numbers(70, 21),
        torch.zeros(2, 40, 1, 33), 1, 0.2, 16, k_scale=torch.ones(1), v_scale=torch.ones(1),
    )  # fmt: skip


def block_fp8_product():
    a, b = (_normal(rows, 256, dtype=torch.float8_e4m3fn) for rows in (37, 160))
    _launcher("model_executor.layers.quantization.utils.fp8_utils.w8a8_triton_block_scaled_mm")(
        a, b, torch.rand(37, 2) + 0.5, torch.rand(2, 2) + 0.5, [128, 128], DTYPE
    )


def experts():
    rows = torch.full((32,), 5, dtype=torch.int32)
    rows[:3], rows[16:18] = _numbers(0, 2, 4), _numbers(1, 3)
    config = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    _launcher("model_executor.layers.fused_moe.fused_moe.invoke_fused_moe_triton_kernel")(
        _normal(5, 96), _normal(2, 80, 96), _normal(5, 1, 80), None, None, None, rows, _numbers(1, 0), _numbers(32),
        False, 1, config, tl.float16, False, False, False, False, False,
    )  # fmt: skip


def delta_rule():
    gates, state = (_normal(1, dtype=torch.float32), _normal(1)), _normal(4, 1, 48, 16, dtype=torch.float32)
    ops, a, b = "third_party.flash_linear_attention.ops", _normal(2, 1), _normal(2, 1).flip(0)
    # The interpreter cannot follow `exp = tl.exp`.
    importlib.import_module(f"vllm.{ops}.fused_recurrent").exp = lambda value: tl.exp(value)
    _launcher(f"{ops}.fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode")(
        _normal(2, 80), a, b, *gates, 0.25, state, _normal(2, 1, 1, 48), _numbers(3, 1), True
    )
    _launcher(f"{ops}.fused_sigmoid_gating.fused_sigmoid_gating_delta_rule_update")(
        gates[0], a, b, gates[1], _normal(1, 2, 1, 16), _normal(1, 2, 1, 16), _normal(1, 2, 1, 48),
        initial_state=state, cu_seqlens=_numbers(0, 1, 2), ssm_state_indices=_numbers(3, 1),
        use_qk_l2norm_in_kernel=True,
    )  # fmt: skip


def convolution():
    from vllm.platforms import current_platform

    with mock.patch.object(type(current_platform), "is_cpu", return_value=False):  # Or it has other launchers.
        importlib.import_module("vllm.model_executor.layers.mamba.ops.causal_conv1d")
    module, weight, state = "model_executor.layers.mamba.ops.causal_conv1d", _normal(300, 4), _normal(4, 3, 300).mT
    _launcher(f"{module}.causal_conv1d_update")(_normal(2, 300), state, weight, conv_state_indices=_numbers(3, 1))
    interpret = GridExecutor.__call__

    def with_tensors(executor, *args, **kwargs):
        """This grid function fills a tensor, and the interpreter would give it a pointer."""
        executor.grid = executor.grid(dict(zip(executor.arg_names, args, strict=False)) | kwargs)
        interpret(executor, *args, **kwargs)

    with mock.patch.object(GridExecutor, "__call__", with_tensors):
        _launcher(f"{module}.causal_conv1d_fn")(
            _normal(5, 300).T, weight, None, state, _numbers(0, 4, 5), _numbers(3, 1), torch.tensor([True, False])
        )


ALL = [
    unified_attention, paged_and_prefix_attention, latent_attention, block_fp8_product, experts, delta_rule,
    convolution,
]  # fmt: skip
