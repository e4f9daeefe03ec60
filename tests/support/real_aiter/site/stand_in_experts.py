"""The launches of AITER's `fused_moe` in PyTorch: its sorting and its stages, held to their real signatures.

AITER still derives the key and looks its row up. The mathematics is its own reference's, with its own quantisers.
"""

import functools
import inspect
import time
import types

import torch
from stand_in_device import DEFAULT_S, calls, from_fp4, unshuffled, unshuffled_powers


def held_to(real, stand_in):
    signature = inspect.signature(real)

    @functools.wraps(real)
    def call(*arguments, **options):
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        return stand_in(types.SimpleNamespace(**bound.arguments))

    return call


def weights_of(w, scale, g, is_first):
    """In fp32, with the rows of gate before those of up."""
    assert w.is_shuffled
    experts, rows, _ = w.shape
    if w.dtype == torch.int4:
        packed = w.view(torch.uint8).view(-1, 1, 4).int()
        codes = torch.cat([packed % 16, packed // 16], 1).view(experts, rows, -1)
        values = unshuffled(((codes + 8) % 16 - 8).to(torch.int8)).float()
        return values * scale.view(experts, -1, rows, 2).transpose(1, 2).flatten(2).repeat_interleave(32, 2)
    values = from_fp4(unshuffled(w)) if w.dtype == torch.float4_e2m1fn_x2 else unshuffled(w).float()
    if g.quant_type.name == "per_1x32":
        powers = unshuffled_powers(scale, experts * rows, values.shape[2] // 32).view(experts, rows, -1)
        values = values * powers.repeat_interleave(32, 2)
        if is_first and getattr(g, "gate_mode", "") == "interleave":
            values = values.view(experts, -1, 2, 16, values.shape[2]).transpose(1, 2).reshape(values.shape)
        return values
    if g.quant_type.name == "per_1x128":
        return values * scale.view(experts, rows // 128, -1).repeat_interleave(128, 1).repeat_interleave(128, 2)
    return values if scale is None else values * scale.view(experts, -1, 1)


def quantised(x, g):
    import aiter

    if g.q_dtype_a.itemsize == 2:
        return x.float()
    if g.q_dtype_a == torch.float4_e2m1fn_x2:
        codes, scale = aiter.get_torch_quant(g.quant_type)(x.view(-1, x.shape[-1]), quant_dtype=g.q_dtype_a)
        return (from_fp4(codes) * (scale.view(torch.uint8).float() - 127).exp2().repeat_interleave(32, 1)).view(x.shape)
    group = {"per_1x32": 32, "per_1x128": 128, "per_Token": x.shape[-1], "per_Tensor": x.numel()}[g.quant_type.name]
    codes, scale = aiter.pertoken_quant(x.view(-1, group), quant_dtype=g.q_dtype_a)
    return (codes.float() * scale).view(x.shape)


def install(module):
    def sort(g):
        assert (g.topk_ids.dtype, g.topk_weights.dtype) == (torch.int32, torch.float32)
        return g.topk_ids, g.topk_weights, g.topk_ids, None, torch.empty(0, dtype=g.moebuf_dtype)

    def layer(g):
        ids, weights, dtype = g.sorted_ids, g.sorted_weights, g.hidden_states.dtype
        assert all(0 <= min(own) <= max(own) < len(g.w1) and len(set(own)) == len(own) for own in ids.tolist())
        w1, w2 = weights_of(g.w1, g.w1_scale, g, True), weights_of(g.w2, g.w2_scale, g, False)
        situ = {"situ_beta": g.beta, "situ_linear_beta": g.linear_beta} if getattr(g, "beta", None) else {}
        hidden = module.torch_moe_stage1(
            quantised(g.hidden_states, g), w1, w2, weights, ids, dtype, g.activation,
            w1_bias=getattr(g, "bias1", None), doweight=g.doweight_stage1, **situ,
        )  # fmt: skip
        return module.torch_moe_stage2(
            quantised(hidden, g), w1, w2, weights, ids, dtype,
            w2_bias=getattr(g, "bias2", None), doweight=not g.doweight_stage1,
        )  # fmt: skip

    def noted(metadata):
        names = [getattr(stage, "keywords", {}).get("kernelName", "") for stage in (metadata.stage1, metadata.stage2)]
        calls.append(("fused_moe", {"kernelName1": names[0], "kernelName2": names[1], "block_m": metadata.block_m}))
        if not names[0]:
            time.sleep(4 * DEFAULT_S)
        return metadata

    # The hook is AITER's own, for its other MoE.
    module._fused_moe_impl = functools.partial(module._fused_moe_impl, _metadata_transform=noted)
    module.moe_sorting = held_to(module.moe_sorting, sort)
    module.fused_moe_1stage = held_to(module.fused_moe_1stage, layer)
    module.fused_moe_2stages = held_to(module.fused_moe_2stages, layer)
