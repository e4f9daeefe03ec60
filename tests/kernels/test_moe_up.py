import pytest
import torch

from kernelpick import kernels
from kernelpick.core import InputError
from kernelpick.kernels import Mxfp4Weights
from kernelpick.kernels.ops.moe_up import OP
from tests.kernels.test_moe import random_weights
from tests.support.kernel_checks import assert_near, every_variant

FORMULAS = {
    "clamped_silu": lambda gate, up: gate.clamp(max=1.5) / (1 + (-gate.clamp(max=1.5)).exp()) * up.clamp(-1.5, 1.5),
    "relu2": lambda *halves: torch.cat(halves, -1).clamp(min=0) ** 2,
}
LIMITS = {"clamped_silu": 1.5, "relu2": None}


def problem(device):
    new = kernels.Inputs(device)
    ids = torch.tensor([[0, 3], [-1, 2], [3, 4]], device=device)
    return new.normal((3, 128), torch.bfloat16), ids, new.normal((4, 64), torch.float32)


def stage1_in_fp64(x, weights, ids, bias, activation):
    y = (weights.dequantize().double()[ids % 4] @ x.double()[:, None, :, None])[..., 0] + bias[ids % 4]
    halves = (y[..., ::2], y[..., 1::2]) if weights.form.interleaved else y.chunk(2, -1)
    return FORMULAS[activation](*halves) * (ids == ids % 4)[..., None]


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("activation", "layout"),
    [("clamped_silu", "aiter_gate_up"), ("clamped_silu", "gpt_oss"), ("relu2", "plain"), ("relu2", "planes64")],
)
def test_each_variant_gives_the_formula_and_zeros_for_padding(device, activation, layout):
    (x, ids, bias), weights = problem(device), random_weights(device, 4, 64, 128, layout.replace("gpt_oss", "plain"))
    if layout == "gpt_oss":
        weights = Mxfp4Weights.from_gpt_oss(*weights.to_gpt_oss())
    wanted, options = stage1_in_fp64(x, weights, ids, bias, activation), {"limit": LIMITS[activation]}
    for what, out in every_variant(
        OP, device, lambda: kernels.moe_up(x, weights, ids, bias, activation=activation, **options)
    ):
        assert_near(out, wanted, 2**-8, what)
        assert not out[ids != ids % 4].any(), what


@pytest.mark.parametrize(("activation", "width"), [("clamped_silu", 32), ("relu2", 64)])
def test_the_whole_mixture_takes_them_and_compiles(device, activation, width):
    (x, ids, bias), up, down = (
        problem(device),
        random_weights(device, 4, 64, 128),
        random_weights(device, 4, 128, width),
    )
    a = stage1_in_fp64(x, up, ids, bias, activation)
    wanted = (down.dequantize().double()[ids % 4] @ a[..., None]).sum(1)[..., 0]
    options = {"gate_up_bias": bias, "activation": activation, "limit": LIMITS[activation]}
    for function in (kernels.moe_experts, torch.compile(kernels.moe_experts, fullgraph=True, backend="eager")):
        assert_near(function(x, up, down, ids, None, **options), wanted, 0.02)


def test_bad_arguments_are_refused():
    (x, ids, _), up = problem("cpu"), random_weights("cpu", 4, 64, 128)
    with pytest.raises(InputError, match="relu2 has no limit"):
        kernels.moe_up(x, up, ids, activation="relu2", limit=7)
    with pytest.raises(InputError, match="as many gate rows as up rows"):
        kernels.moe_up(x, random_weights("cpu", 4, 63, 128), ids)
    with pytest.raises(InputError, match=r"down must have shape \(4, n, 64\)"):
        kernels.moe_experts(x, up, random_weights("cpu", 4, 128, 32), ids, None, activation="relu2")
    with pytest.raises(InputError, match="situ, clamped_silu, relu2"):
        kernels.moe_experts(x, up, up, ids, None, activation="relu")
