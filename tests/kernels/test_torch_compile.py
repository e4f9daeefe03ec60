"""The ops inside `torch.compile(fullgraph=True)`, with a dynamic token count."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from kernelpick import kernels
from kernelpick.kernels.ops import gemm
from kernelpick.resolver import Resolver
from tests.support.following import gemm_snapshot


def block(device):
    """A function of `x [tokens, 256]` that calls every op, and the state that it updates."""
    new = kernels.Inputs(device)
    weight, router = (torch.nn.Parameter(new.normal((n, 256), torch.bfloat16, std=0.06)) for n in (256, 8))
    bias, heads = new.normal((8,), torch.float32), new.normal((2,), torch.float32)
    gate_up, down = (
        kernels.Mxfp4Weights.from_plain(
            new.integers((8, n, k // 2), torch.uint8, 0, 256), new.integers((8, n, k // 32), torch.uint8, 120, 123)
        )
        for n, k in ((128, 256), (256, 64))
    )
    state = new.normal((400, 2, 32, 32), torch.float32)

    def run(x, state):
        y = kernels.gemm(x[:, None], weight, weight[0])[:, 0]
        logits = kernels.router_projection(y, router, out=x.new_empty((x.shape[0], 8), dtype=torch.float32))
        ids, weights = kernels.router_topk(logits, bias, 2, groups=2, scaling=2.5)
        q, k, v, a, b = y[:, None, :196].split([64, 64, 64, 2, 2], dim=2)
        q, k, v = (part.unflatten(2, (2, 32)) for part in (q, k, v))
        out, slots = v.new_empty(v.shape), torch.arange(x.shape[0], device=x.device)
        kernels.gdn_decode(q, k, v, a, b, heads, heads, slots, state, out, True, write_indices=slots + 200)
        packed, same = (kernels.pack_query(y.view(-1, 2, 128), kv_heads) for kv_heads in (2, 1))
        return [
            kernels.router_scores(logits, None),
            kernels.clamped_swiglu(y[:, :128], y[:, 128:], 7.0, activation="gpt_oss"),
            kernels.attention_head_gate(out, a),
            kernels.unpack_query(packed, 2, 128),
            kernels.unpack_query(same, 2, 128),
            kernels.moe_layer(y, router, gate_up, down, 2, router_bias=bias, deterministic=True),
            kernels.moe_stage2(kernels.moe_stage1(y, gate_up, ids), down, ids, weights, deterministic=True),
        ]

    return run, state


def test_every_op_compiles_once_for_all_token_counts(device):
    run, state = block(device)
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(run, fullgraph=True, backend=counter)
    ours, theirs = state.clone(), state.clone()
    for tokens in (150, 2, 3, 16, 33):
        x = kernels.Inputs(device, tokens).normal((tokens, 256), torch.bfloat16)
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close([*compiled(x, ours), ours], [*run(x, theirs), theirs], rtol=0, atol=0)
    assert (counter.frame_count, ours.equal(state)) == (1, False)


def test_the_choice_follows_the_real_size_and_not_the_traced_one(tmp_path, monkeypatch):
    configs = [{"upcast": True, "chunk": chunk} for chunk in (64, 256)]
    (tmp_path / "snapshot.json").write_text(gemm_snapshot("cpu", "torch", *configs).to_json())
    kernels.use_resolver(Resolver(tmp_path / "snapshot.json"))
    ran = []
    monkeypatch.setitem(gemm.OP.runs, "torch", lambda config, *arguments: ran.append(config["chunk"]))
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(kernels.gemm, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (32, 8, 20):
        compiled(torch.ones(tokens, 528).bfloat16(), torch.ones(272, 528).bfloat16())
    assert (ran, counter.frame_count) == ([256, 64, 256], 1)


def test_bad_arguments_keep_their_message():
    compiled = torch.compile(kernels.gemm, fullgraph=True, backend="eager")
    with pytest.raises(ValueError, match=r"weight must have shape \[n, 8\]"):
        compiled(torch.ones(2, 8).bfloat16(), torch.ones(4, 9).bfloat16())
