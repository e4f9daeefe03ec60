"""`router_scores`, `clamped_swiglu` and `attention_head_gate`."""

import pytest
import torch

from kernelpick import kernels
from kernelpick.core import InputError
from kernelpick.kernels.ops import attention_head_gate, clamped_swiglu, router_scores
from tests.support.harness import golden
from tests.support.kernel_checks import (
    assert_matches_reference,
    assert_near,
    every_variant,
    sample_candidates,
    target_for,
)


@pytest.mark.interpreted
@pytest.mark.parametrize("activation", ["step3", "gpt_oss"])
@pytest.mark.parametrize(("dtype", "share"), [(torch.bfloat16, 2**-8), (torch.float32, 1e-6)])
def test_golden_activations(device, activation, dtype, share):
    v = golden("activations", device)
    gate, up = torch.cat([v["gate"], v["up"]], dim=1).to(dtype).chunk(2, dim=1)
    for what, out in every_variant(
        clamped_swiglu.OP, device, lambda: kernels.clamped_swiglu(gate, up, v["limit"].item(), activation=activation)
    ):
        assert out.dtype == dtype
        assert_near(out, v[f"out_{activation.replace('_', '')}"], share, what)


@pytest.mark.interpreted
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("op", "family"),
    [
        *((router_scores.OP, {"experts": experts}) for experts in (37, 288)),
        (clamped_swiglu.OP, {"width": 1001}),
        *(
            (attention_head_gate.OP, {"heads": heads, "head_dim": size})
            for heads, size in ((64, 16), (96, 32), (5, 80))
        ),
    ],
    ids=lambda value: getattr(value, "name", None) or "x".join(map(str, value.values())),
)
def test_variants_on_sizes_that_no_block_divides(device, op, family, dtype):
    shape = op.spec.shape({"tokens": 3, "dtype": dtype, **family})
    for candidate in sample_candidates(op, shape, target_for(device), 1):
        assert_matches_reference(op, candidate, shape, device)


def test_no_limit_is_exactly_plain_swiglu(device):
    gate, up = (kernels.Inputs(device, seed).normal((3, 500), torch.float32, std=40.0) for seed in (0, 1))
    unlimited = kernels.clamped_swiglu(gate, up, 0)
    torch.testing.assert_close(unlimited, torch.nn.functional.silu(gate) * up, rtol=1e-5, atol=1e-20)
    assert all(torch.equal(kernels.clamped_swiglu(gate, up, limit), unlimited) for limit in (-1.0, None, torch.inf))
    assert kernels.clamped_swiglu(gate, up, 7).abs().max() == 49


@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 3)])
def test_leading_sizes_views_and_parameters(device, leading):
    new = kernels.Inputs(device)
    x = torch.nn.Parameter(new.normal((*leading, 6, 33), torch.float32))
    attn, gate, bias = x[..., 1:], x[..., 0], new.normal((6,), torch.bfloat16)
    results = [
        (kernels.attention_head_gate(attn, gate), attn * gate.sigmoid()[..., None]),
        (kernels.router_scores(gate, bias), gate.sigmoid() + bias),
        (
            kernels.clamped_swiglu(attn[..., :16], attn[..., 16:], 0),
            torch.nn.functional.silu(attn[..., :16]) * attn[..., 16:],
        ),
    ]
    for ours, wanted in results:
        torch.testing.assert_close(ours, wanted.detach())
        assert not ours.requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: kernels.clamped_swiglu(torch.ones(2, 3, 4), torch.ones(6, 4), 7),
            r"up must have gate's shape, \[2, 3, 4\]",
        ),
        (lambda: kernels.clamped_swiglu(torch.ones(4), torch.ones(4).half(), 7), "up must be torch.float32"),
        (lambda: kernels.clamped_swiglu(torch.ones(4), torch.ones(4), "7"), "limit must be a number, got '7'"),
        (lambda: kernels.clamped_swiglu([1.0], torch.ones(1), 7), "gate must be a torch.Tensor, got list"),
        (lambda: kernels.attention_head_gate(torch.ones(2, 3, 4), torch.ones(2, 4)), r"gate must have shape \[2, 3\]"),
        (lambda: kernels.attention_head_gate(torch.ones(3), torch.ones(3)), "attn must have at least 2 dimensions"),
        (lambda: kernels.router_scores(torch.ones(2, 3).double(), None), "logits must be torch.float32 or"),
        (lambda: kernels.router_scores(torch.ones(2, 3), torch.ones(2)), r"bias must have shape \[3\]"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.ones(2**18 + 1, 64, 128, dtype=torch.bfloat16, device="cuda")
    x[-1] = kernels.Inputs("cuda").normal((64, 128), x.dtype)
    for call in (
        lambda x: kernels.attention_head_gate(x, x[..., 0]),
        lambda x: kernels.clamped_swiglu(x.flatten(1), x.flatten(1), 7),
        lambda x: kernels.pack_query(x, 8).transpose(0, 1),
    ):
        assert torch.equal(call(x)[-1:], call(x[-1:].clone()))
