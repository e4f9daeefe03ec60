"""PyTorch stand-ins for the `torch.ops._C` kernels that vLLM's CPU platform calls, under their names."""

import functools
import itertools

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_BYTES = torch.stack([_E2M1.repeat(16), _E2M1.repeat_interleave(16)], dim=1)
_expert_maps = [None]


def _spans(starts, requests=None):
    """Each request's number, or its entry in `requests`, with its first row and the row after its last."""
    numbers = itertools.count() if requests is None else requests.tolist()
    return [(n, *span) for n, span in zip(numbers, itertools.pairwise(starts.tolist()), strict=False)]


def _slots(blocks, positions, block_size):
    return blocks[positions // block_size] * block_size + positions % block_size


def init_cpu_memory_env(nodes):
    pass


def get_scheduler_metadata(*arguments):
    return torch.empty(0)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *options):
    rows = (slots >= 0).nonzero().flatten()
    block, offset = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[block, :, offset], value_cache[block, :, offset] = key[rows], value[rows]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, out, starts, lengths, scale, causal, alibi, window, tables, softcap, _, sinks, *rest
):
    assert causal and alibi is None and not softcap
    block_size, group = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, start, end in _spans(starts):
        length = int(lengths[request])
        for first in range(start, end, 256):
            last = min(first + 256, end)
            at = torch.arange(first, last)[:, None] + length - end
            seen = torch.arange(max(0, int(at[0]) - window + 1) if window > 0 else 0, int(at[-1]) + 1)
            keys, values = (
                cache[tables[request, seen // block_size], :, seen % block_size].float().repeat_interleave(group, 1)
                for cache in (key_cache, value_cache)
            )
            scores = torch.einsum("qhd,khd->hqk", query[first:last].float(), keys) * scale
            scores.masked_fill_((seen > at) | (seen <= at - (window if window > 0 else length)), -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, last - first, 1)], dim=-1)
            out[first:last] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(seen)], values)


def convert_weight_packed(weight):
    """Like the real kernel's, this layout is not the checkpoint's, so whoever mistakes one for the other is wrong."""
    return weight.flip(1)


def convert_scale_packed(scale):
    return scale.flip(1)


def _product(x, weight, scale, bias, expert):
    values = _BYTES[weight[expert].int()].view(*scale.shape[1:], 32) * torch.exp2(scale[expert] - 127.0)[..., None]
    return (x.float() @ values.flatten(1).T).flip(1) + (0 if bias is None else bias[expert])


def _honouring_expert_map(apply):
    """vLLM's CPU experts drop the map that expert parallelism needs."""

    @functools.wraps(apply)
    def wrapper(*arguments, **keywords):
        _expert_maps[0] = keywords["expert_map"]
        return apply(*arguments, **keywords)

    return wrapper


def fused_experts_cpu(*arguments):
    """MXFP4 experts with gpt-oss's activation. 0.36 passes the output first."""
    if len(arguments) == 17:
        out, (x, w1, w2, weights, ids, _, _, s1, s2, _, _, _, b1, b2, alpha, limit, _) = None, arguments
    else:
        out, x, w1, w2, weights, ids, _, s1, s2, _, _, _, _, b1, b2, alpha, limit, _, _ = arguments
    if _expert_maps[0] is not None:
        ids = torch.where(ids < 0, -1, _expert_maps[0][ids])
    total = torch.zeros(x.shape, dtype=torch.float32)
    for expert in ids[ids >= 0].unique().tolist():
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        both = _product(x[rows], w1, s1, b1, expert)
        gate, up = both[:, ::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
        hidden = (gate * torch.sigmoid(alpha * gate) * (up + 1)).to(x.dtype)
        total.index_add_(0, rows, _product(hidden, w2, s2, b2, expert) * weights[rows, slots, None])
    return total.to(x.dtype) if out is None else out.copy_(total)


def silu_and_mul(out, x):
    gate, up = x.chunk(2, dim=-1)
    out.copy_(torch.nn.functional.silu(gate) * up)


# The model runner of 0.26.


def compute_slot_mapping_kernel_impl(starts, positions, tables, slots, block_size):
    for request, start, end in _spans(starts):
        slots[start:end] = _slots(tables[request], positions[start:end], block_size)


# The model runner of 0.36. `requests` gives each row of the batch its row in the runner's state.


def gather_block_table_cpu(tables, out, requests, counts, rows):
    for row, request in enumerate(requests.tolist()):
        out[row, : counts[request]] = tables[request, : counts[request]]


def compute_slot_mapping_cpu(tables, slots, requests, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for request, start, end in _spans(starts, requests) if enabled else ():
        slots[start:end] = _slots(tables[request], positions[start:end], block_size)


def prepare_prefill_inputs_cpu(input_ids, upcoming, requests, starts, tokens, prompt_lengths, computed):
    for request, start, end in _spans(starts, requests):
        if computed[request] < prompt_lengths[request]:
            input_ids[start:end] = tokens[request, computed[request] :][: end - start]


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (request, start, end) in enumerate(_spans(starts, requests)):
        lengths[row] = computed[request] + end - start
        positions[start:end] = computed[request] + torch.arange(end - start)


def combine_sampled_and_draft_tokens_cpu(input_ids, requests, sampled, starts, lengths, prompt_lengths, *drafts):
    for row, (request, _, end) in enumerate(_spans(starts, requests)):
        if lengths[row] > prompt_lengths[request]:
            input_ids[end - 1] = int(sampled[request])
    return starts[1 : len(requests) + 1].long() - 1


def post_update_cpu(requests, computed, last, bins, sampled, counts, rejected, starts, tokens, totals):
    for row, (request, start, end) in enumerate(_spans(starts, requests)):
        if counts[row]:
            last[request] = tokens[request, totals[request]] = int(sampled[row, 0])
            totals[request] += 1
        computed[request] += end - start - rejected[row]


def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, tokens):
    spans = _spans(starts, requests)
    return torch.cat([tokens[request, computed[request] + 1 :][: end - start] for request, start, end in spans]).long()


def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, apply_temperature, *options):
    chosen = []
    for row, request, position in zip(logits.float(), requests.tolist(), positions.tolist(), strict=False):
        if temperature := float(temperatures[request]):
            noise = torch.Generator().manual_seed(hash((int(seeds[request]), position)))
            row = row / (temperature if apply_temperature else 1)
            row = row - torch.empty_like(row).exponential_(generator=noise).log()
        chosen.append(row.argmax())
    return torch.stack(chosen)


def apply_logit_bias_cpu(logits, requests, positions, counts, allowed, *others):
    for row, request in zip(logits, requests.tolist(), strict=False):
        if counts[request]:
            barred = torch.ones_like(row, dtype=torch.bool).index_fill_(
                0, allowed[request, : counts[request]].long(), 0
            )
            row.masked_fill_(barred, -torch.inf)
