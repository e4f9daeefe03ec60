import torch

from . import ActivationType, QuantType

VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def unshuffled(codes, scales):
    """Reads each byte at the offset where `shuffle_weight_a16w4` and `shuffle_scale_a16w4` put it."""
    assert (codes.dtype, scales.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu) and codes.is_shuffled
    experts, rows, width = codes.shape
    columns = -(width // 16 // -8) * 8
    assert scales.shape == (experts * rows, columns) and rows % 32 == width % 64 == 0
    n, j, g = torch.arange(rows)[:, None], torch.arange(width), torch.arange(width // 16)
    tile, lane = n // 16, n % 16
    w = codes.view(torch.uint8).view(experts, -1)[:, tile * 16 * width + j // 16 * 256 + lane * 16 + j % 16].long()
    places = tile // 2 * 32 * columns + g // 8 * 256 + g % 4 * 64 + lane * 4 + g // 4 % 2 * 2 + tile % 2
    powers = (scales.view(torch.uint8).view(experts, -1)[:, places].float() - 127).exp2()
    return VALUES[torch.stack([w % 16, w // 16], -1).flatten(2)] * powers.repeat_interleave(32, 2)


def fused_moe(
    hidden_states, w1, w2, topk_weight, topk_ids, expert_mask=None, activation=ActivationType.Silu,
    quant_type=QuantType.No, doweight_stage1=False, w1_scale=None, w2_scale=None, a1_scale=None, a2_scale=None,
    block_size_M=None, num_local_tokens=None, moe_sorting_dispatch_policy=0, dtype=None, hidden_pad=0,
    intermediate_pad=0, bias1=None, bias2=None, splitk=0, swiglu_limit=None, beta=None, linear_beta=None,
    gate_mode="separated", output=None,
):  # fmt: skip
    assert quant_type == QuantType.per_1x32 and gate_mode == "separated" and expert_mask is None
    assert (topk_ids.dtype, topk_weight.dtype) == (torch.int32, torch.float32)
    assert all(0 <= min(ids) <= max(ids) < len(w1) and len(set(ids)) == len(ids) for ids in topk_ids.tolist())
    assert all(bias is None or bias.dtype == torch.float32 for bias in (bias1, bias2))
    if bias1 is not None and (activation == ActivationType.Situv2 or w2.shape[2] % 128):
        raise NotImplementedError("no per-expert bias")
    ids = topk_ids.long()
    h = torch.einsum("td,tsnd->tsn", hidden_states.float(), unshuffled(w1, w1_scale)[ids])
    gate, up = (h if bias1 is None else h + bias1[ids]).chunk(2, dim=2)
    if activation == ActivationType.Situv2:
        a = beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()
    else:
        assert activation == ActivationType.Swiglu and len(ids) < 256, "the activations would be quantised"
        a = gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid() * (up.clamp(-7, 7) + 1)
    y = torch.einsum("tsi,tsni->tsn", a.bfloat16().float(), unshuffled(w2, w2_scale)[ids])
    result = (topk_weight[..., None] * (y if bias2 is None else y + bias2[ids])).sum(1).bfloat16()
    return result if output is None else output.copy_(result)
