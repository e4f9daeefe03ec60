"""In a child with real vLLM: makes it pick its Triton backends on the CPU, with PyTorch in place of their kernels."""

import contextlib
from unittest import mock

import torch

from kernelpick.engines.vllm.releases import setting


def _widened(values, scales):
    rows = scales if len(scales) == len(values) else scales.repeat_interleave(128, 0)[: len(values)]
    return values.float() * rows.repeat_interleave(128, 1)


def _block_product(A, B, As, Bs, block_size=None, output_dtype=torch.bfloat16):
    return (_widened(A, As) @ _widened(B, Bs).T).to(output_dtype)


def _quantized(x, *_, **__):
    groups = x.float().unflatten(1, (-1, 128))
    scales = groups.abs().amax(2).clamp(min=1e-10) / 448
    return (groups / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def _experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, a1q_scale, **_):
    """As `TritonExperts.apply` rounds: to bf16 after each product and after the activation."""
    ids, total = (
        topk_ids if expert_map is None else expert_map[topk_ids],
        torch.zeros(output.shape, dtype=torch.float32),
    )
    for expert in range(len(w1)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        if self.w1_scale is None:
            gate, up = (hidden_states[tokens] @ w1[expert].T).chunk(2, dim=1)
            parts = (torch.nn.functional.silu(gate) * up) @ w2[expert].T
        else:
            x = hidden_states.view(torch.uint8)[tokens].view(hidden_states.dtype)
            gate, up = _block_product(x, w1[expert], a1q_scale[tokens], self.w1_scale[expert]).chunk(2, dim=1)
            a, scales = _quantized(torch.nn.functional.silu(gate) * up)
            parts = _block_product(a, w2[expert], scales, self.w2_scale[expert])
        total.index_add_(0, tokens, parts * topk_weights[tokens, slots, None])
    output.copy_(total)


def _topk_softmax(weights, ids, _, logits, renormalize, *__, **___):
    shares, places = logits.float().softmax(1).sort(descending=True, stable=True)
    weights.copy_(shares[:, : ids.shape[1]])
    weights /= weights.sum(1, keepdim=True) if renormalize else 1
    ids.copy_(places[:, : ids.shape[1]])


@contextlib.contextmanager
def triton_backends():
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
    from vllm.platforms import PlatformEnum, current_platform

    is_old, layers = setting()["release"] == "0.26", "vllm.model_executor.layers"
    kernel = getattr(linear, "TritonFp8BlockScaledMMKernel" if is_old else "TritonFp8BlockLinearKernel")
    fp8, bf16 = (Fp8MoeBackend.TRITON, TritonExperts), (UnquantizedMoeBackend.TRITON, TritonExperts)
    compressed = f"{layers}.quantization.compressed_tensors.compressed_tensors"
    a_gpu = mock.Mock(wraps=current_platform, is_cpu=lambda: False)  # 0.36 has a router for CPUs alone.
    with (
        mock.patch.dict(linear._POSSIBLE_FP8_BLOCK_KERNELS, {PlatformEnum.CPU: [kernel]}),
        mock.patch.object(kernel, "is_supported", lambda *_: (True, None)),
        mock.patch(f"{layers}.quantization.utils.fp8_utils.w8a8_triton_block_scaled_mm", _block_product),
        mock.patch(f"{layers}.fused_moe.utils.per_token_group_quant_fp8", _quantized),
        mock.patch(f"{layers}.quantization.fp8.select_fp8_moe_backend", return_value=fp8),
        mock.patch(f"{compressed}_moe.compressed_tensors_moe_w8a8_fp8.select_fp8_moe_backend", return_value=fp8),
        mock.patch(
            f"{layers}.fused_moe.unquantized_fused_moe_method.select_unquantized_moe_backend", return_value=bf16
        ),
        mock.patch(f"{layers}.quantization.quark.quark.QuarkConfig._check_scheme_supported", return_value=True),
        mock.patch("vllm._custom_ops.topk_softmax", _topk_softmax),
        mock.patch(f"{layers}.fused_moe.router.router_factory.current_platform", a_gpu, create=True),
        mock.patch.object(TritonExperts, "apply", _experts),
    ):
        yield


@contextlib.contextmanager
def deep_gemm():
    """Makes vLLM 0.26 load its linear layers for DeepGEMM on Hopper, which keeps their scales as they are."""
    from vllm.model_executor.kernels import linear
    from vllm.platforms import PlatformEnum, current_platform
    from vllm.utils import deep_gemm

    kernel, choices = linear.DeepGemmFp8BlockScaledMMKernel, linear._POSSIBLE_FP8_BLOCK_KERNELS
    with (
        mock.patch.dict(choices, {PlatformEnum.CPU: [kernel, *choices[PlatformEnum.CPU]]}),
        mock.patch.object(kernel, "is_supported", lambda *_: (True, None)),
        mock.patch.object(type(current_platform), "support_deep_gemm", lambda *_: True),
        mock.patch.multiple(
            deep_gemm,
            has_deep_gemm=lambda: True,
            _fp8_gemm_nt_impl=mock.Mock(),
            _transform_sf_into_required_layout_impl=lambda sf, **_: sf,
        ),
    ):
        deep_gemm.is_deep_gemm_supported.cache_clear()
        deep_gemm.is_deep_gemm_e8m0_used.cache_clear()
        yield
