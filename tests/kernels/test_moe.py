"""The two stages of the mixture of experts, and the whole layer."""

import contextlib
from unittest import mock

import pytest
import torch

from kernelpick import kernels
from kernelpick.core import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.kernels import Mxfp4Weights
from kernelpick.kernels.ops import moe_experts, moe_stage1, moe_stage2
from kernelpick.kernels.registry import builtin_ops
from tests.support.harness import golden
from tests.support.kernel_checks import (
    assert_matches_reference,
    assert_near,
    every_variant,
    forced,
    replayed,
    sample_candidates,
    target_for,
)

STAGES = [moe_stage1.OP, moe_stage2.OP]
LAYOUTS = ["plain", "aiter", "aiter_gate_up", "planes32", "planes64"]
BF16_STEP = 2**-8


def random_weights(device, experts, n, k, layout="best", scales=(120, 125)):
    new = kernels.Inputs(device, n)
    w, scale = (
        new.integers((experts, n, k // 2), torch.uint8, 0, 256),
        new.integers((experts, n, k // 32), torch.uint8, *scales),
    )
    return Mxfp4Weights.from_plain(w, scale, layout=layout)


def share_for(what):
    """Each bf16 atomic, or part, is rounded on its own."""
    return BF16_STEP if getattr(what, "config", {"combine": ""}).get("combine", "reduce") == "reduce" else 1e-2


@pytest.mark.interpreted
@pytest.mark.parametrize("name", ["moe_stage2_0", "moe_stage2_1"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_golden_stage2(device, name, layout):
    v = golden(name, device)
    weights = Mxfp4Weights.from_plain(v["w"], v["scale"], layout=layout)
    if layout == "aiter":
        weights = Mxfp4Weights.from_aiter(v["w_shuffled"], v["scale_shuffled"])
    cases = {"out": (v["topk_weights"], v["bias"])}
    if layout in ("aiter", "planes64"):
        cases |= {"out_nobias": (v["topk_weights"], None), "out_noweight": (None, v["bias"])}
    for key, arguments in cases.items():
        call = lambda arguments=arguments: kernels.moe_stage2(v["a"], weights, v["topk_ids"], *arguments)  # noqa: E731
        for what, out in every_variant(moe_stage2.OP, device, call):
            assert_near(out, v[key], share_for(what), (what, key))


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("activation", "key", "layout"),
    [
        *(("gpt_oss", "out_gptoss", layout) for layout in LAYOUTS),
        *((name, f"out_{name}", layout) for name in ("silu", "situ") for layout in ("aiter", "planes64")),
        ("step3", "out_silu", "plain"),
    ],
)
def test_golden_stage1(device, activation, key, layout):
    v = golden("moe_stage1_0", device)
    weights = Mxfp4Weights.from_plain(v["w"], v["scale"], layout=layout)
    for what, out in every_variant(
        moe_stage1.OP,
        device,
        lambda: kernels.moe_stage1(v["x"], weights, v["topk_ids"], v["bias"], activation=activation),
    ):
        assert_near(out, v[key], BF16_STEP, what)


@pytest.mark.interpreted
@pytest.mark.parametrize("op", STAGES, ids=lambda op: op.name)
@pytest.mark.parametrize("layout", ["best", "aiter"])
def test_golden_gpt_oss_block(device, op, layout):
    v = golden("gptoss_block", device)
    gate_up, down = (
        Mxfp4Weights.from_gpt_oss(v[f"{n}_blocks"], v[f"{n}_scales"], layout=layout) for n in ("gate_up", "down")
    )
    biases = {name: v[name] for name in ("router_bias", "gate_up_bias", "down_bias")}
    for what, out in every_variant(
        op, device, lambda: kernels.moe_layer(v["x"], v["router_weight"], gate_up, down, 4, **biases)
    ):
        assert_near(out, v["out"], 1e-2, what)


@pytest.mark.interpreted
@pytest.mark.parametrize("op", STAGES, ids=lambda op: op.name)
@pytest.mark.parametrize(
    ("tokens", "sizes", "layout"),
    [(1, (32, 32), "plain"), (37, (160, 96), "aiter"), (5, (96, 352), "planes32"), (301, (288, 160), "planes64")],
)
def test_awkward_sizes_and_routing(device, op, tokens, sizes, layout):
    family = {"model_dim": sizes[0], "inter_dim": sizes[1], "experts": 5, "top_k": 3, "layout": layout}
    # The stage's own n need not be a multiple of anything.
    family |= {"inter_dim": sizes[1] - 3, "activation": "step3"} if op is moe_stage1.OP else {"model_dim": sizes[0] - 3}
    shape = op.spec.shape({"tokens": tokens, **family})
    for candidate in sample_candidates(op, shape, target_for(device), 3 if device == "cuda" else 1):
        assert_matches_reference(op, candidate, shape, device)


@pytest.mark.interpreted
@pytest.mark.parametrize("layout", ["plain", "aiter", "planes64"])
@pytest.mark.parametrize(("first", "last"), [(11, 144), (0, 251), (0, 255)])
def test_every_scale_byte_means_the_same_in_every_variant(device, layout, first, last):
    bytes_ = torch.tensor(
        [first, first + 1, first + 2, 64, 127, 128, min(last, 129), min(last, 200), last] + [127] * 23, device=device
    )
    w = torch.full((1, 32, 64), 0x3F, dtype=torch.uint8, device=device)  # -6 and 1.5
    weights = Mxfp4Weights.from_plain(w, bytes_.byte().view(1, 32, 1).expand(1, 32, 4), layout=layout)
    a = torch.zeros(2, 1, 128, dtype=torch.bfloat16, device=device)
    a[0, 0, 0], a[1, 0, 97] = 2.0**15, 2.0**10 if first else 1.0
    ids = torch.zeros(2, 1, dtype=torch.int32, device=device)
    wanted = (a[:, 0].double() @ weights.dequantize()[0].double().T).bfloat16()
    assert wanted[0, 0] == -6 * 2.0 ** (first - 112)
    assert wanted[:, 8].isnan().all() == (last == 255)
    # A result that is itself subnormal may be flushed.
    for what, out in every_variant(moe_stage2.OP, device, lambda: kernels.moe_stage2(a, weights, ids, None), each=0):
        torch.testing.assert_close(out, wanted, rtol=0, atol=2.0**-125, equal_nan=True, msg=f"{what}: {out}")


def test_padding_slots_add_nothing_whatever_they_hold(device):
    weights, new = random_weights(device, 4, 64, 128), kernels.Inputs(device)
    a, gammas = new.normal((3, 2, 128), torch.bfloat16), torch.ones(3, 2, device=device)
    ids = torch.tensor([[1, -1], [4, 9], [3, 3]], device=device)
    a[0, 1] = a[1] = gammas[0, 1] = torch.nan
    dense = weights.dequantize()
    wanted = torch.stack([dense[1] @ a[0, 0].float(), torch.zeros_like(dense[0, :, 0]), dense[3] @ a[2].float().sum(0)])
    for what, out in every_variant(moe_stage2.OP, device, lambda: kernels.moe_stage2(a, weights, ids, gammas)):
        assert_near(out, wanted, 1e-2, what)


def test_no_tokens_views_and_parameters(device):
    gate_up, down, new = random_weights(device, 4, 128, 96), random_weights(device, 4, 96, 64), kernels.Inputs(device)
    router, x = torch.nn.Parameter(new.normal((4, 96), torch.bfloat16)), new.normal((5, 192), torch.bfloat16)[:, ::2]
    assert kernels.moe_layer(x[:0], router, gate_up, down, 2).shape == (0, 96)
    bias = new.normal((4, 96), torch.bfloat16)
    # In one process, so that a launch recorded for one dtype of bias would be reused wrongly.
    outs = [
        kernels.moe_layer(rows, router, gate_up, down, 2, down_bias=torch.nn.Parameter(offsets), deterministic=True)
        for rows, offsets in ((x, bias), (x.contiguous(), bias.float()), (x, bias))
    ]
    assert torch.equal(outs[0], outs[1])
    assert torch.equal(outs[0], outs[2])
    assert not outs[0].requires_grad
    with torch.autocast(device, torch.bfloat16):
        assert kernels.moe_layer(x, router, gate_up, down, 2).isfinite().all()


@pytest.mark.parametrize("target", ["h100", "mi355x", pytest.param("mi300x", marks=pytest.mark.thorough)])
def test_a_deterministic_family_admits_no_atomics(target):
    target, layout = parse_target(target), "planes64" if target == "h100" else "aiter"
    family = {"model_dim": 3072, "inter_dim": 3072, "experts": 128, "top_k": 4, "layout": layout}
    for deterministic in (True, False):
        shape = moe_stage2.OP.spec.shape({"tokens": 64, **family, "deterministic": deterministic})
        ways = {c.config.get("combine") for c in sample_candidates(moe_stage2.OP, shape, target, 40)}
        assert ways == {None, "reduce", "reduce_bf16"} | (set() if deterministic else {"atomic"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.ones(3, 2, 64)}, "a must be torch.bfloat16"),
        ({"a": torch.ones(3, 2, 96).bfloat16()}, r"a must have shape \[3, 2, 64\], got \[3, 2, 96\]"),
        ({"weights": torch.ones(4, 32, 32)}, "weights must be Mxfp4Weights, got Tensor"),
        ({"topk_ids": torch.zeros(3, 3).int()}, r"topk_ids must have shape \[3, 2\]"),
        ({"topk_weights": torch.zeros(3, 2).int()}, "topk_weights must be torch.float32"),
        ({"bias": torch.zeros(32)}, r"the bias of weights must have shape \[4, 32\]"),
        ({"sorting": (1, 2)}, "sorting must be what moe_sort gives"),
        ({"sorting": "of another call"}, "sort this call's topk_ids"),
        ({"deterministic": "yes"}, "deterministic must be true or false"),
    ],
)
def test_stage2_refuses_before_any_launch(change, message):
    ids = torch.zeros(3, 2).int()
    good = {"a": torch.ones(3, 2, 64).bfloat16(), "weights": random_weights("cpu", 4, 32, 64), "topk_ids": ids}
    if isinstance(change.get("sorting"), str):
        change = {"sorting": kernels.moe_sort(ids, 5)}
    with no_launches(), pytest.raises(InputError, match=message):
        kernels.moe_stage2(**good | {"topk_weights": None} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(3, 32).bfloat16()}, r"x must have shape \[tokens, 64\]"),
        ({"router_weight": torch.ones(5, 64).bfloat16()}, r"router_weight must have shape \[4, 64\]"),
        ({"down": random_weights("cpu", 4, 64, 64, "plain")}, r"down must have shape \(4, n, 32\)"),
        ({"gate_up": random_weights("cpu", 4, 63, 64, "plain")}, "an even n"),
        ({"down_bias": torch.ones(4, 3)}, "the bias of down must have shape"),
        ({"top_k": 5}, "top_k must be an int from 1 to 4"),
        ({"activation": "gelu"}, "activation must be one of silu, step3, gpt_oss, situ"),
        ({"activation": "silu", "limit": 7}, "silu has no limit"),
        ({"limit": torch.nan}, "limit must be a number"),
    ],
)
def test_the_layer_refuses_before_any_launch(change, message):
    good = {"x": torch.ones(3, 64).bfloat16(), "router_weight": torch.ones(4, 64).bfloat16(), "top_k": 2}
    good |= {"gate_up": random_weights("cpu", 4, 64, 64), "down": random_weights("cpu", 4, 64, 32)}
    with no_launches(), pytest.raises(InputError, match=message):
        kernels.moe_layer(**good | change)


@contextlib.contextmanager
def no_launches():
    with contextlib.ExitStack() as stack:
        for op in builtin_ops().values():
            stack.enter_context(forced(op, lambda shape: pytest.fail(f"launched at {shape}")))
        yield


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 50])
def test_the_layer_never_waits_and_replays_on_changed_inputs(tokens):
    gate_up, down = random_weights("cuda", 32, 5760, 2880), random_weights("cuda", 32, 2880, 2880)
    new = kernels.Inputs("cuda")
    router, x = new.normal((32, 2880), torch.bfloat16), new.normal((tokens, 2880), torch.bfloat16, std=0.1)
    layer = lambda: kernels.moe_layer(x, router, gate_up, down, 4, deterministic=True)  # noqa: E731
    out, replay = replayed(layer)
    for _ in range(3):
        x.copy_(new.normal(x.shape, x.dtype, std=0.1))
        replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            eager = layer()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(out, eager)
        assert out.abs().sum() > 0


@pytest.mark.parametrize("tokens", [1, 50])
def test_the_layer_on_aiters_layout_is_one_op_that_equals_the_stages(device, tokens):
    gate_up, down = random_weights(device, 8, 768, 512, "aiter"), random_weights(device, 8, 512, 384, "aiter")
    new = kernels.Inputs(device)
    router, x = new.normal((8, 512), torch.bfloat16), new.normal((tokens, 512), torch.bfloat16, std=0.1)
    biases = {"gate_up_bias": new.normal((8, 768), torch.float32), "down_bias": new.normal((8, 512), torch.bfloat16)}
    on_cpu = {name: bias.cpu() for name, bias in biases.items()}
    layer = lambda: kernels.moe_layer(x, router, gate_up, down, 3, **biases)  # noqa: E731
    with mock.patch.dict(moe_experts.OP.__dict__, dispatch=mock.Mock(wraps=moe_experts.OP.dispatch)):
        out = layer()
        moe_experts.OP.dispatch.assert_called_once()
    out, replay = replayed(layer) if device == "cuda" else (out, lambda: out.copy_(layer()))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        x.copy_(new.normal(x.shape, x.dtype, std=0.1))
        replay()
        stages = kernels.moe_layer(
            x.cpu(), router.cpu(), gate_up.to("cpu"), down.to("cpu"), 3, **on_cpu, deterministic=True
        )
        assert_near(out.cpu(), stages, 1e-2)
        assert_near(compiled().cpu(), stages, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["aiter", "planes64"])
def test_weights_past_32_bit_offsets(layout):
    gate_up = random_weights("cuda", 520, 4096, 2048, layout)
    assert gate_up.codes.numel() > 2**31
    last = Mxfp4Weights(gate_up.codes[-1:], gate_up.scales[-1:], gate_up.form)
    x, ids = kernels.Inputs("cuda").normal((2, 2048), torch.bfloat16), torch.full((2, 1), 519, device="cuda")
    y = x.float() @ last.dequantize()[0].T
    for what, out in every_variant(moe_stage2.OP, "cuda", lambda: kernels.moe_stage2(x[:, None], gate_up, ids, None)):
        assert_near(out, y, 1e-2, what)
    for what, out in every_variant(moe_stage1.OP, "cuda", lambda: kernels.moe_stage1(x, gate_up, ids), each=0):
        assert_near(out[:, 0], torch.nn.functional.silu(y[:, :2048]) * y[:, 2048:], 1e-2, what)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["plain", "planes64"])
def test_activations_past_32_bit_offsets(layout):
    """Stage 1's output, stage 2's input and its parts each have over 2^31 elements."""
    tokens, new = 132_000, kernels.Inputs("cuda")
    gate_up, down = random_weights("cuda", 8, 8192, 128, layout), random_weights("cuda", 8, 4096, 4096, layout)
    x, ids = new.normal((tokens, 128), torch.bfloat16), new.integers((tokens, 4), torch.int32, 0, 8)
    out = kernels.moe_experts(x, gate_up, down, ids, None)
    on_cpu = kernels.moe_experts(x[-2:].cpu(), gate_up.to("cpu"), down.to("cpu"), ids[-2:].cpu(), None)
    assert_near(out[-2:].cpu(), on_cpu, 1e-2)
