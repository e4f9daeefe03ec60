from unittest import mock

import pytest
import torch

from kernelpick import kernels
from kernelpick.core import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.kernels.ops.fp8_gemm import OP
from kernelpick.kernels.ops.fp8_gemm.variants import Fp8Operands
from kernelpick.kernels.shared import fp8
from kernelpick.kernels.shared.fp8.device import quantize_rows
from kernelpick.tuner import Campaign
from kernelpick.tuner.campaign.definition import Workload
from kernelpick.tuner.campaign.plan import plan_families
from kernelpick.tuner.child.check import Case
from tests.support.kernel_checks import (
    INTERPRETED,
    assert_matches_reference,
    assert_near,
    every_variant,
    sample_candidates,
    target_for,
)

FN, FNUZ = fp8.DTYPES.values()
RAGGED = {"tokens": 3, "n": 144, "k": 384}
SHAPES = [
    RAGGED | {"n": 130, "bias": True},
    RAGGED | {"x_scale": "pow2", "layout": "aiter"},
    RAGGED | {"x_scale": "given", "tokens": 70},
    RAGGED | {"scaling": "channel", "k": 160, "x_scale": "given", "layout": "aiter"},
    RAGGED | {"dtype": "e4m3fnuz"},
    RAGGED | {"scaling": "channel", "k": 400, "n": 37, "bias": True},
]


def named(shape):
    return "-".join(map(str, shape.values()))


@pytest.mark.parametrize(
    "shape",
    [*SHAPES, pytest.param({"tokens": 1, "n": 2112, "k": 7168}, marks=pytest.mark.thorough), RAGGED | {"tokens": 1100}],
    ids=named,
)
def test_sampled_candidates_match_the_reference(device, shape):
    shape = OP.spec.shape(shape)
    for candidate in sample_candidates(OP, shape, target_for(device), 4):
        assert_matches_reference(OP, candidate, shape, device)


@pytest.mark.interpreted
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("shape", SHAPES, ids=named)
def test_each_kernel_with_its_quantisation_fused_and_apart(device, shape, fuse):
    shape, target = OP.spec.shape(shape), target_for(device)
    if target.backend == "cpu":
        pytest.skip("runs under the interpreter")
    configs = [
        ("wave_rows", {"block_n": 16, "block_k": 512, "num_warps": 1}),
        ("wave_slices", {"block_n": 32, "prefetch": 512}),
        ("matrix_unit", {"split_k": 2, "prefetch": 2048}),
        ("matrix_unit", {"block_n": 128, "block_k": 256, "group_m": 8, "weights_first": not fuse}),
    ]
    for variant, config in configs:
        candidate = OP.spec.variants[variant].complete(config | {"fuse": fuse}, target)
        is_slow = INTERPRETED and variant == "wave_rows" and shape["tokens"] > 3
        if not (is_slow or OP.spec.objection(candidate, shape, target)):
            assert_matches_reference(OP, candidate, shape, device)


@pytest.mark.interpreted
@pytest.mark.parametrize("rule", ["exact", "pow2"])
def test_the_kernels_round_every_value_as_pytorch_does_ties_included(device, rule):
    if target_for(device).backend == "cpu":
        pytest.skip("runs under the interpreter")
    mantissas, scaling = 1 + torch.arange(128, device=device) / 128, fp8.Scaling(True, rule)
    # Each group has its largest magnitude first, then 127 mantissas of one binade below it.
    x = (mantissas * 2.0 ** -torch.arange(1, 17, device=device)[:, None]).repeat(128, 1, 1)
    x[:, :, 0] = -mantissas[:, None]
    x = x.flatten(1).bfloat16()
    values, scales = torch.empty_like(x, dtype=FN), torch.empty(16, 128, device=device)
    constants = scaling.constants(FN) | {"K": 2048, "GROUPS": 16, "EARLY": False, "OVERLAP": False}
    quantize_rows((128, 1, 1), x, values, scales, 128, 2048, **constants)
    wanted, wanted_scales = fp8.quantize(x, FN, scaling)
    assert torch.equal(scales.T, wanted_scales)
    assert torch.equal(values.view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.parametrize(
    ("dtype", "scaling", "largest", "scale"),
    [
        (FN, (True, "exact"), 7.0, 2**-6),
        (FN, (True, "exact"), 0.0, 1e-10 / 448),
        (FN, (True, "pow2"), 7.0, 2**-6),
        (FN, (True, "pow2"), 7.5, 2**-5),
        (FN, (False, "exact"), 0.0, 1 / (512 * 448)),
        (FNUZ, (True, "exact"), 7.0, 2**-5),
    ],
)
def test_the_scales_are_the_engines(dtype, scaling, largest, scale):
    scales = fp8.quantize(torch.full((1, 128), -largest), dtype, fp8.Scaling(*scaling))[1]
    assert scales.item() == pytest.approx(scale, rel=1e-6, abs=0)


def swapped_scale_index(given):
    return given._replace(weight_scale=given.weight_scale.T.reshape(given.weight_scale.shape))


def dropped_last_block(given):
    return given._replace(x=given.x[:, :-128], weight=given.weight[:, :-128], weight_scale=given.weight_scale[:, :-1])


def tile_across_two_blocks(given):
    scales = given.weight_scale.clone()
    scales[:, 1] = scales[:, 0]
    return given._replace(weight_scale=scales)


def not_quantised(given):
    return given._replace(x_scale=torch.ones(len(given.x), 1))


@pytest.mark.parametrize("fault", [swapped_scale_index, dropped_last_block, tile_across_two_blocks, not_quantised])
@pytest.mark.parametrize(("tokens", "k"), [(1, 25600), (16, 512)])
def test_the_check_has_teeth(fault, tokens, k):
    case = Case(OP, OP.spec.shape({"tokens": tokens, "n": 512, "k": k}), "cpu", seed=0)

    def problem(change):
        return case.check(lambda *given: given[-1].copy_(change(Fp8Operands(*given)).product(torch.float32))).problem

    assert problem(lambda given: given) is None
    assert "the tolerance is" in problem(fault)


@pytest.mark.parametrize("scaling", ["block", "channel"])
def test_the_check_passes_an_engine_that_multiplies_by_the_reciprocal(scaling):
    def engine(x, _, weight, weight_scale, bias, rule, shuffled, out):
        scales = fp8.quantize(x, FN, rule)[1]
        values = (x.float().unflatten(1, (scales.shape[1], -1)) * (1 / scales)[..., None]).flatten(1).to(FN)
        out.copy_(kernels.fp8_gemm(values, weight, weight_scale, x_scale=scales))

    case = Case(OP, OP.spec.shape({"tokens": 256, "n": 64, "k": 512, "scaling": scaling}), "cpu", seed=0)
    assert case.check(engine).errors["rms"] < 2**-8


@pytest.mark.interpreted
@pytest.mark.parametrize("kind", ["strided", "quantised", "shuffled"])
def test_other_arguments_give_the_plain_product(device, kind):
    x, _, weight, scales, bias, scaling, *_ = OP.inputs(
        OP.spec.shape(SHAPES[0] | RAGGED), kernels.Inputs(device)
    ).values()
    values, x_scales = fp8.quantize(x, FN, scaling)
    wanted = (values.float() * x_scales.repeat_interleave(128, 1)) @ (
        weight.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:144]
    ).T + bias
    padded = torch.cat([weight.view(torch.uint8)] * 2, dim=1).view(FN)[:, :384]
    # AITER's order: 16 rows, then 32 columns, then their two halves, then the row, then the byte.
    shuffled = weight.view(torch.uint8).view(9, 16, 12, 2, 16).permute(0, 2, 3, 1, 4).reshape(144, 384).view(FN)
    shuffled.is_shuffled = True
    arguments = {
        "strided": (torch.cat([x, x], dim=1)[None, :, 384:], padded, scales.T.contiguous().T, bias),
        "shuffled": (x, shuffled, scales, bias),
        "quantised": (values, weight, scales, bias, x_scales.T.contiguous().T),
    }[kind]
    for candidate, out in every_variant(OP, device, lambda: kernels.fp8_gemm(*arguments)):
        assert_near(out.squeeze(0), wanted, 2**-7, candidate)


def test_aiters_shuffled_weights_are_not_copied():
    x, _, weight, scales, *_ = OP.inputs(OP.spec.shape(RAGGED), kernels.Inputs("cpu")).values()
    with mock.patch.object(type(OP), "dispatch") as dispatch:
        kernels.fp8_gemm(x, weight, scales, shuffled=True)
    assert dispatch.call_args.args[2].data_ptr() == weight.data_ptr() and dispatch.call_args.kwargs["layout"] == "aiter"


def test_no_tokens_and_torch_compile(device):
    x, _, weight, scales, *_ = OP.inputs(OP.spec.shape(RAGGED), kernels.Inputs(device)).values()
    assert kernels.fp8_gemm(x[:0], weight, scales).shape == (0, 144)
    compiled = torch.compile(kernels.fp8_gemm, fullgraph=True, backend="aot_eager")
    rounded_up = kernels.fp8_gemm(x, weight, scales, pow2_scales=True)
    assert torch.equal(compiled(x, weight, scales, pow2_scales=True), rounded_up)
    assert not torch.equal(kernels.fp8_gemm(x, weight, scales), rounded_up)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 256)}, "x must be torch.bfloat16, got torch.float32"),
        ({"x": torch.ones(2, 256).to(FN)}, "give its scales as x_scale"),
        ({"x": torch.ones(2, 256).to(FN), "x_scale": torch.ones(2, 1)}, r"x_scale must have shape \[2, 2\]"),
        ({"weight": torch.ones(8, 256).bfloat16()}, "weight must be torch.float8_e4m3fn or torch.float8_e4m3fnuz"),
        ({"weight_scale": torch.ones(2, 1)}, r"\[8, 1\] for channels, or \[1, 2\] for blocks; got \[2, 1\]"),
        ({"x": torch.ones(2, 48).bfloat16(), "weight": torch.ones(8, 48).to(FN)}, "multiple of 128, not 48"),
        ({"x": torch.ones(2, 40).bfloat16(), "weight": torch.ones(8, 40).to(FN)}, "multiple of 16, got 40"),
        ({"bias": torch.ones(5).bfloat16()}, r"bias must have shape \[8\], got \[5\]"),
        ({"shuffled": True}, r"n a multiple of 16 and k of 32; got shape \[8, 256\]"),
    ],
)
def test_mismatched_arguments_are_refused(change, message):
    given = {"x": torch.ones(2, 256).bfloat16(), "weight": torch.ones(8, 256).to(FN), "weight_scale": torch.ones(1, 2)}
    with pytest.raises(InputError, match=message):
        kernels.fp8_gemm(**given | change)


@pytest.mark.parametrize(
    ("target", "n", "layouts"),
    [("mi355x", 144, ["plain", "aiter"]), ("mi355x", 130, ["plain"]), ("h100", 144, ["plain"])],
)
def test_amd_tunes_the_shuffled_layout_too_where_the_sizes_allow_it(target, n, layouts):
    campaign = Campaign(workloads=[Workload(op=OP.name, shape={"n": n, "k": 256}, tokens=[1])])
    plans = plan_families(campaign, {OP.name: OP.spec}, parse_target(target))
    assert [plan.family["layout"] for plan in plans] == layouts
