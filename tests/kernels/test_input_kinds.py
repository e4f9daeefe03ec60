"""Booleans, FP8, FP4 and expanded tensors, as inputs and outputs of a check."""

import pytest
import torch

from kernelpick.engines.decorator.tolerances import usual_tolerance
from kernelpick.kernels import Default, Inputs, Op, Tolerance, Variant
from kernelpick.kernels.authoring.tensors import FP4, bits, pack_fp4, unpack_fp4
from kernelpick.tuner.child.check import Case

FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]


def op_of(inputs, reference):
    variants, defaults = [Variant("only", print)], [Default("only", {})]
    return Op("kinds", "", [], variants, defaults, inputs, reference, lambda _: Tolerance(0, 0), cold=["x"])


@pytest.mark.parametrize("dtype", [torch.bool, FP4, *FP8], ids=str)
def test_any_element_left_unwritten_fails_one_of_the_two_checks(dtype, device):
    def inputs(shape, new):
        x = new.integers((3, 40), dtype, 0, 2) if dtype == torch.bool else new.normal((3, 40), dtype, std=3)
        return {"x": x, "out": new.output((3, 40), dtype)}

    op = op_of(inputs, lambda x, out: {"out": x})
    cases = [Case(op, {}, device, 0, edge_cases) for edge_cases in (False, True)]
    assert not any(case.check(lambda x, out: bits(out).copy_(bits(x))).problem for case in cases)
    for left in range(120):

        def run(x, out, left=left):
            kept = bits(out).view(-1)[left].clone()
            bits(out).copy_(bits(x)).view(-1)[left] = kept

        assert any(case.check(run).problem for case in cases)


def test_fp4_is_drawn_and_compared_by_its_values():
    packed = torch.tensor([[0x21, 0xF8]], dtype=torch.uint8).view(FP4)
    assert unpack_fp4(packed).tolist() == [[0.5, 1.0, 0.0, -6.0]]
    assert bits(pack_fp4(torch.tensor([[0.6, 1.2, -0.1, -99.0]]))).tolist() == [[0x21, 0xF8]]
    assert Tolerance(0.2, 0.2).compare(packed, torch.tensor([[0.6, 1.2, 0.1, -5.5]])).problem is None
    assert "is off" in Tolerance(0.2, 0.2).compare(packed, torch.tensor([[0.6, 1.2, 0.1, 5.5]])).problem
    assert unpack_fp4(Inputs("cpu").normal((64, 64), FP4, std=2)).std() == pytest.approx(2, rel=0.05)
    assert Inputs("cpu").normal((64,), FP8[0], std=1e4).float().isfinite().all()


def test_an_expanded_input_keeps_its_strides_and_is_guarded_and_counted_once(device):
    def inputs(shape, new):
        return {
            "x": new.normal((2, 8), torch.float32)[:, None, ::2].expand(2, 5, 4),
            "out": new.output((2, 5, 4), torch.float32),
        }

    op = op_of(inputs, lambda x, out: {"out": x})
    case, other = Case(op, {}, device, 0), Case(op, {}, device, 1)
    arguments = case.arguments()
    assert (arguments["x"].stride(), op.bytes_read(arguments)) == ((8, 0, 2), 32)
    other.load_into(arguments)
    arguments["out"].copy_(arguments["x"])
    assert other.judge(arguments).problem is None
    assert case.check(lambda x, out: (out.copy_(x), x[1, 3].zero_())).problem == "x is an input, and was changed"


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_the_default_tolerance_of_an_fp8_output_allows_its_rounding_and_little_more(dtype):
    wanted, usual = Inputs("cpu").normal((4096,), torch.float32), usual_tolerance([dtype])
    assert usual.suited_to(dtype).compare(wanted.to(dtype), wanted).problem is None
    assert usual.suited_to(dtype).compare((wanted * 1.001).to(dtype), wanted.to(dtype)).problem is None
    assert usual.suited_to(dtype).compare((wanted * 1.12).to(dtype), wanted).problem
    assert usual.suited_to(torch.bfloat16).compare(wanted.to(dtype).bfloat16(), wanted).problem
