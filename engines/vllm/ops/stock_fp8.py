"""vLLM's own FP8 products and Triton experts, called on given tensors. The tuner builds their layers here."""

from __future__ import annotations

import copy
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from kernelpick.core.values import Values
from kernelpick.engines.plugin.layer import first
from kernelpick.engines.plugin.ops.fp8_linear import by_channel, read_weights
from kernelpick.engines.plugin.ops.incumbent import loaded
from kernelpick.engines.plugin.ops.stored_experts import Routed
from kernelpick.engines.vllm.ops.fp8_linear import KERNELS
from kernelpick.engines.vllm.ops.stock import config_with_model, one_rank
from kernelpick.engines.vllm.releases import VLLM
from kernelpick.kernels.authoring.op import Shape
from kernelpick.kernels.shared import fp8

_BLOCK = (fp8.GROUP, fp8.GROUP)


class Linear(NamedTuple):
    """A loaded FP8 layer's kernel. `fields` are its family's, with the rule by which vLLM would quantise a bf16 x."""

    kernel: Any
    fields: Values
    is_transposed: bool


# One kernel for each size of weight and of scales stands for all: vLLM chooses it by those alone.
linears: dict[tuple[torch.Size, torch.Size], Linear] = {}
_experts: dict[Values, tuple[Any, Any]] = {}


def kernel_of(layer: Any) -> Any:
    """None for a layer that is not FP8. compressed-tensors and Quark keep it in a scheme."""
    return getattr(getattr(layer, "scheme", layer.quant_method), "fp8_linear", None)


def read_linear(layer: Any) -> tuple[Linear, Tensor, Tensor] | str:
    """With its weight `[n, k]` and its scales; or why our kernels cannot run it."""
    kernel = kernel_of(layer)
    kind, config = type(kernel).__name__, kernel.config
    name = next((name for name, starts in KERNELS.items() if kind.startswith(starts)), None)
    if name is None or getattr(kernel, "use_bpreshuffle", False):
        return f"its FP8 kernel is {kind}"
    (n, k), groups = config.weight_shape, tuple(config.activation_quant_key.scale.group_shape)
    by_block, scale = groups == (1, fp8.GROUP), getattr(layer, "weight_scale_inv", None)
    scale, is_transposed = layer.weight_scale if scale is None else scale, not by_block and name != "aiter"
    weight = layer.weight.T if is_transposed else layer.weight
    is_bf16 = {config.input_dtype, config.out_dtype} == {torch.bfloat16}
    scaling = "block" if by_block else "channel" if groups == (1, -1) else ""
    if isinstance(fields := read_weights(n, k, weight, scale, scaling, is_bf16), str):
        return fields
    rounds_up = getattr(kernel, "fallback", kernel).quant_fp8.use_ue8m0
    fields |= {"layout": "aiter" if "Preshuffled" in kind else "plain", "kernel": name, "x_scale": fp8.RULES[rounds_up]}
    return Linear(copy.copy(kernel), Values(fields), is_transposed), weight, scale


def linear(x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    kernel, fields, is_transposed = linears[weight.shape, weight_scale.shape]
    if fields["scaling"] == "channel":
        return kernel.apply_scaled_mm(  # type: ignore[no-any-return]
            A=x, B=weight.T if is_transposed else weight, out_dtype=torch.bfloat16, As=x_scale, Bs=weight_scale,
            bias=bias, output_shape=[len(x), len(weight)],
        )  # fmt: skip
    if x_scale is None and kernel.apply_input_quant:
        x, x_scale = kernel.quant_fp8(x, None, None, use_triton=kernel.use_triton)
    return kernel.apply_block_scaled_mm(A=x, B=weight, As=x_scale, Bs=weight_scale)  # type: ignore[no-any-return]


def build_linear(shape: Shape, device: torch.device) -> Tensor:
    """Has vLLM pick the family's kernel, as it would in a model. Gives a weight as that kernel holds it."""
    built, weight, scale = _linear(shape["n"], shape["k"], shape["scaling"], device)
    # Only a block kernel can be given a bf16 x, and vLLM adds the bias after it.
    is_given = shape["x_scale"] == "given" and getattr(built.kernel, "apply_input_quant", True)
    fields = {**built.fields, "bias": False} if shape["scaling"] == "block" else {**built.fields, "x_scale": "given"}
    VLLM.expect(shape, fields | ({"x_scale": "given"} if is_given else {}))
    linears[weight.shape, scale.shape] = built
    return weight


@functools.lru_cache(maxsize=4)
def _linear(n: int, k: int, scaling: str, device: torch.device) -> tuple[Linear, Tensor, Tensor]:
    with one_rank(config_with_model(False), device, torch.bfloat16), device:
        method = _by_block() if scaling == "block" else CompressedTensorsConfig.from_config(by_channel())
        layer = loaded(ReplicatedLinear(k, n, bias=False, quant_config=method, prefix="linear"))
    return VLLM.accepted(read_linear(layer))


def read_experts(layer: Any) -> dict[str, Any] | str:
    """The fields of its family that its weights decide; or why our kernels cannot run them."""
    kernel = getattr(layer.quant_method, "moe_kernel", None)
    backend = type(kernel.fused_experts if kernel else layer.quant_method).__name__
    if "DeepGemm" in backend and envs.is_set("VLLM_USE_DEEP_GEMM"):
        return f"its backend is {backend}, which VLLM_USE_DEEP_GEMM=1 forces. Unset that: DeepGEMM is on by default"
    if backend != "TritonExperts":
        return f"its backend is {backend}" if kernel else f"its method is {backend}"
    assert kernel
    own, down = kernel.fused_experts.quant_config, layer.w2_weight
    is_fp8 = down.dtype in fp8.NAMES and tuple(own.block_shape or ()) == _BLOCK and own.use_fp8_w8a8
    if why := first(
        [
            (not is_fp8 and (down.dtype != torch.bfloat16 or own.quant_dtype), "it is neither bf16 nor block FP8"),
            (is_fp8 and own.w2_scale.dtype != torch.float32, "its scales are packed"),
            (layer.activation.value != "silu" or own.gemm1_clamp_limit, "its activation is not plain SiLU"),
            (getattr(layer.moe_config, "swiglu_limit", None), "its activation is not plain SiLU"),
            (layer.moe_config.has_bias, "it has biases"),
            ("NoDPEP" not in type(kernel.prepare_finalize).__name__, "its tokens are exchanged among ranks"),
            (getattr(kernel.fused_experts, "defer_finalize", False), "vLLM sums its experts in a later kernel"),
        ]
    ):
        return why
    fields = dict(zip(("experts", "model_dim", "inter_dim"), down.shape, strict=True))
    rule = fp8.RULES[is_fp8 and is_deep_gemm_e8m0_used()]
    return fields | {"dtype": fp8.NAMES[down.dtype] if is_fp8 else "bf16", "x_scale": rule}


def build_experts(shape: Shape, device: torch.device) -> Any:
    """The layer as a model builds it, which `experts` then runs. Only the latest is kept."""
    if (family := Values(shape, tokens=0)) not in _experts:
        _experts.clear()
        ranks, factory = shape["expert_ranks"], getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
        with one_rank(config := config_with_model(ranks > 1), device, torch.bfloat16), device:
            runner = factory(
                shape["experts"] * ranks, shape["top_k"], shape["model_dim"], shape["inter_dim"], tp_size=ranks,
                quant_config=None if shape["dtype"] == "bf16" else _by_block(), prefix="experts",
            )  # fmt: skip
            layer = loaded(runner.routed_experts)
        VLLM.expect(shape, VLLM.accepted(read_experts(layer)))
        _experts[family] = runner, config
    return _experts[family][0].routed_experts


def experts(call: Routed, is_timed: bool) -> Tensor:
    """The kernel holds its scales, so they are copied in, except where the call is timed."""
    ((runner, config),) = _experts.values()
    layer, weights, ids = runner.routed_experts, call.topk_weights, call.topk_ids
    kernel = layer.quant_method.moe_kernel
    if call.down_scale is not None and not is_timed:
        kernel.fused_experts.w1_scale.data.copy_(call.gate_up_scale)
        kernel.fused_experts.w2_scale.data.copy_(call.down_scale)
    with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=len(call.x)):
        if call.logits is not None:
            weights, ids = runner.router.select_experts(call.x, call.logits)
        return kernel.apply(  # type: ignore[no-any-return]
            call.x, call.gate_up, call.down, weights, ids, activation=layer.activation,
            global_num_experts=layer.global_num_experts, expert_map=call.expert_map, apply_router_weight_on_input=False,
        )  # fmt: skip


def _by_block() -> Any:
    return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=list(_BLOCK))
