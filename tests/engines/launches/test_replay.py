"""Recorded launches as ops, with real kernels under Triton's interpreter."""

import functools
import itertools
import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpick.core.errors import InputError, LeftAloneError
from kernelpick.core.hardware.target import CPU, parse_target
from kernelpick.engines.decorator.tolerances import usual_tolerance
from kernelpick.engines.launches.replay import REPLAY
from kernelpick.kernels import Inputs
from kernelpick.tuner.child.check import Case
from kernelpick.tuner.child.compiler import Compiler
from kernelpick.tuner.child.jobs import BuildJob, TrialJob
from kernelpick.tuner.child.measurer import Measurer
from kernelpick.tuner.child.stock import Stock
from kernelpick.tuner.child.timing import MAX_CALLS, Timer
from tests.support.recorded import candidate_of, record, surveyed


def replayed(program, folder, call):
    record(folder, call)
    (replays,) = surveyed(folder, program.__file__).kernels.values()
    return replays, replays.op, next(iter(replays.launches))


def problem(op, shape, candidate):
    return Case(op, shape, "cpu", 0).check(functools.partial(op.runs[candidate.variant], candidate.config)).problem


@pytest.mark.parametrize(
    ("name", "restored"),
    [
        ("scale", {"out": False}),
        ("embed", {"cache": False}),
        ("advance", {"offsets": True, "out": False}),
        ("accumulate", {"total": True}),
        ("add", {"a": True}),
    ],
)
def test_what_a_kernel_writes_is_found_and_put_back_before_each_timed_launch(program, folder, name, restored):
    replays, op, shape = replayed(program, folder, getattr(program, f"run_{name}"))
    candidate = candidate_of(replays, "against_stock", num_warps=1)
    assert problem(op, shape, candidate) is None
    arguments = op.inputs(shape, Inputs("cpu"))
    replay = arguments[REPLAY]
    assert {written.buffer.name: written.is_restored for written in replay._written} == restored
    for _ in range(3):
        op.runs["against_stock"].repeatable(candidate.config, *arguments.values())
    for written in replay._written:
        assert replay._gather(written).view(-1).equal(replay.wanted[written.name][0].view(torch.int64))


def launched_with(op, shape, kernel, device):
    arguments = op.inputs(shape, Inputs(device))
    with mock.patch.object(kernel, "run") as run:
        op.runs["stock"]({}, *arguments.values())
    return run.call_args.kwargs


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_replay_has_the_originals_aliasing_and_alignment(program, folder, device):
    _, op, shape = replayed(program, folder, program.run_add)
    given = launched_with(op, shape, program.add, device)
    assert [given[name].data_ptr() - given["a"].data_ptr() for name in ("b", "out")] == [76, 0]
    assert given["a"].data_ptr() % 16 == 4


def test_the_largest_buffer_is_allocated_first(program, folder):
    _, op, shape = replayed(program, folder, lambda: program.run_embed(cache_rows=2**26))
    with mock.patch("torch.empty", side_effect=torch.empty) as empty:
        op.inputs(shape, Inputs("meta"))
    assert empty.call_args_list[0].args == (2**32,)


@pytest.mark.parametrize(("most_bytes", "calls"), [(1 << 20, MAX_CALLS), (1 << 14, 1)])
def test_a_table_too_large_to_rotate_is_timed_one_launch_to_a_flush(program, folder, most_bytes, calls):
    _, op, shape = replayed(program, folder, program.run_embed)
    with mock.patch("kernelpick.engines.launches.replay._MAX_ROTATED_BYTES", most_bytes):
        assert len(Stock("cpu", Timer(1 << 16, 1 << 30)).get(op, shape).calls) == calls


def test_a_large_cache_is_compiled_for_as_one_on_amd(program, folder):
    from triton.backends.amd.compiler import HIPBackend

    _, op, shape = replayed(program, folder, lambda: program.run_embed(cache_rows=2**26))
    given = launched_with(op, shape, program.embed, "meta")
    assert [HIPBackend.is_within_2gb(given[name]) for name in ("table", "cache")] == [True, False]


def test_tuples_dtypes_functions_and_descriptors_come_back(program, folder):
    def launch():
        described = TensorDescriptor.from_tensor(program.random(16, 16), [8, 16])
        pair = program.random(16).half(), float("inf")
        with mock.patch("triton.runtime.interpreter.GridExecutor"):
            program.scale[(1,)](described, pair, 4, program.clear, program.tl.bfloat16)

    _, op, shape = replayed(program, folder, launch)
    given = launched_with(op, shape, program.scale, "meta")
    assert (given["x"].block_shape, given["x"].base.shape) == ([8, 16], (16, 16))
    assert (given["out"][0].dtype, given["out"][1]) == (torch.float16, float("inf"))
    assert (given["factor"], given["BLOCK"]) == (program.clear, program.tl.bfloat16)


def after_each_launch(kernel, action):
    run = kernel.run

    def altered(**named):
        run(**named)
        action(named)

    return mock.patch.object(kernel, "run", altered)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda named: named["cache"][41, 3].mul_(1.01), "cache, as written, is off by"),
        (lambda named: named["cache"][40, 0].add_(1), "cache, as written, is off by"),
        (lambda named: named["cache"][63, 0].add_(1), "what the stock launch leaves unwritten"),
        (lambda named: named["slots"][0].add_(1), "what the stock launch leaves unwritten"),
        (lambda named: named["table"][9, 0].add_(1), "table is an input, and was changed"),
    ],
)
def test_a_candidate_that_writes_wrongly_or_elsewhere_fails_and_spoils_nothing(program, folder, fault, message):
    replays, op, shape = replayed(program, folder, program.run_embed)
    case, candidate = Case(op, shape, "cpu", 0), candidate_of(replays, "against_stock")
    run = functools.partial(op.runs[candidate.variant], candidate.config)
    with after_each_launch(program.embed, fault):
        assert message in case.check(run).problem
    assert case.check(run).problem is None


def test_a_small_output_among_large_values_is_held_to_its_own_scale(program, folder):
    def launch():
        program.scale[(1,)](program.random(16), 1000 * program.random(128), 16, 0.001, 16)

    _, op, shape = replayed(program, folder, launch)
    case = Case(op, shape, "cpu", 0)
    with after_each_launch(program.scale, lambda named: named["out"][:16].mul_(1.01)):
        assert "is off by" in case.check(functools.partial(op.runs["stock"], {})).problem


def test_other_tiles_of_a_long_prefills_attention_pass_and_a_dropped_key_does_not(program, folder):
    """The first rows of its output average few values, so they and their rounding errors are far above the rest."""
    scores, values = 0.3 * program.random(4, 128, 128), program.random(4, 128, 64).flip(0).bfloat16().float()
    scores += torch.full((128, 128), -torch.inf).triu(1)
    rest = program.random(8064, 4, 64) / torch.arange(128, 8192).sqrt().view(-1, 1, 1)

    def attention(tile, first=0):
        peaks = scores.cummax(2).values[..., tile - 1 :: tile].repeat_interleave(tile, 2)
        weights = (scores - peaks).exp().bfloat16() * (peaks - scores.logsumexp(2, keepdim=True)).exp()
        early = weights[..., first:] @ values[:, first:]
        return torch.cat([early.transpose(0, 1), rest]).bfloat16().view(-1)

    half = program.random(16).bfloat16()
    with mock.patch("triton.runtime.interpreter.GridExecutor"):
        _, op, shape = replayed(program, folder, lambda: program.scale[(1,)](half, half, 16, 1.0, 16))
    wanted = torch.stack([stock := attention(32), torch.zeros_like(stock)])
    assert usual_tolerance([torch.bfloat16]).compare(attention(4), stock).problem  # Against one scale for all rows.
    assert op.tolerance(shape).compare(attention(4), wanted).problem is None
    assert "is off by" in op.tolerance(shape).compare(attention(4, first=1), wanted).problem


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("name", "why"), [("clear", "writes only zeros"), ("spoil", "most of out NaN")])
def test_an_output_that_can_judge_nothing(program, folder, name, why):
    _, op, shape = replayed(program, folder, getattr(program, f"run_{name}"))
    with pytest.raises(LeftAloneError, match=why):
        Case(op, shape, "cpu", 0)


def test_an_output_that_differs_from_run_to_run(program, folder):
    _, op, shape = replayed(program, folder, program.run_scale)
    turns = itertools.count()
    drifting = after_each_launch(program.scale, lambda named: named["out"][0].add_(next(turns)))
    with drifting, pytest.raises(LeftAloneError, match="differs from run to run, in out"):
        Case(op, shape, "cpu", 0)


def test_declared_tiles_change_the_grid_and_a_wrong_rule_fails_the_check(program, folder):
    replays, op, shape = replayed(program, folder, lambda: program.run_scale(200))
    assert problem(op, shape, candidate_of(replays, "against_stock.tiles", BLOCK=64)) is None
    assert "BLOCK < 256" in op.spec.objection(candidate_of(replays, "against_stock.tiles", BLOCK=256), shape, CPU)

    program.SCALE_TILES = replace(program.SCALE_TILES, grid={0: "n_elements // BLOCK"})
    wrong = surveyed(folder, program.__file__).kernels["launching.scale"]
    assert "is off by" in problem(wrong.op, shape, candidate_of(wrong, "against_stock.tiles", BLOCK=64))
    assert wrong.spec.variants["stock"].source != op.spec.variants["stock"].source


def test_an_autotuned_kernel_has_its_own_tiles_with_any_warps(program, folder):
    replays, op, shape = replayed(program, folder, program.run_negate)
    assert (shape["tokens"], shape["width"]) == (40, 32)
    assert op.spec.variants["against_stock"].params["BLOCK"].values == [8, 32, 128]
    assert problem(op, shape, candidate_of(replays, "against_stock", BLOCK=32, num_warps=1)) is None


def test_tiles_that_a_launch_rules_out_are_refused_at_that_size_and_are_no_failure(program, folder):
    program.SCALE_TILES = replace(program.SCALE_TILES, limits="x_0 % BLOCK == 0")
    record(folder, program.run_negate, program.run_scale)
    with mock.patch.dict(os.environ):
        modules, kernels = [program.__file__, str(folder)], surveyed(folder, program.__file__).kernels
        measurer = Measurer(lambda _: None, modules, use_gpu=False, graphs=False)
        with mock.patch.object(Compiler, "_intercept_launches"):
            compiler = Compiler(lambda _: None, modules, parse_target("h100"), 1 << 16)

    def statuses(name, variant, block):
        replays = kernels[f"launching.{name}"]
        op, shapes = replays.spec.name, sorted(replays.launches, key=lambda shape: shape["tokens"])
        candidate = replays.spec.variants[variant].complete({"BLOCK": block}, parse_target("h100"))
        with mock.patch("triton.runtime.interpreter.GridExecutor"):
            build = compiler.run(BuildJob(op, candidate, shapes))
        return [build.status, *(measurer.run(TrialJob(op, shape, candidate, 0)).status for shape in shapes)]

    assert statuses("negate", "against_stock", 128) == ["refused", "refused"]
    assert statuses("scale", "against_stock.tiles", 64) == ["ok", "refused", "ok"]


def test_an_edit_lapses_the_declaration_and_the_recording(program, folder):
    record(folder, program.run_scale)
    file = Path(program.__file__)
    file.write_text(file.read_text().replace("* factor, mask", "* factor + 0, mask"))
    del sys.modules["launching"]
    assert "changed since it was recorded" in surveyed(folder, file).notes["launching.scale"]

    record(again := folder.with_name("again"), sys.modules["launching"].run_scale)
    found = surveyed(again, file)
    assert "has lapsed" in found.notes["launching.scale"]
    assert list(found.kernels["launching.scale"].spec.variants) == ["stock", "against_stock"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"space": {"BLOK": [16]}}, "unknown name 'BLOK'"),
        ({"grid": {0: "cdiv(n, BLOCK)"}}, "unknown name 'n'"),
        ({"grid": {3: "1"}}, "axes are 0, 1 and 2"),
        ({"grid": {0: "n_elements / 2"}}, "is not allowed"),
        ({"keys": "factor"}, "keys must be a list"),
        ({"sizes": {"rows": "x_0"}}, "the rule for tokens"),
        ({"space": {"BLOCK": [1.5]}}, "distinct whole numbers"),
    ],
)
def test_a_bad_declaration_is_an_error(program, folder, change, message):
    record(folder, lambda: program.run_scale(16))
    with pytest.raises(InputError, match=message):
        program.SCALE_TILES = replace(program.SCALE_TILES, **change)
        surveyed(folder, program.__file__)


def test_trials_carry_over_to_a_recording_of_the_same_work(program, tmp_path):
    def gather(name, scale, offset):
        values, out = scale * program.random(32), program.random(16)
        launch = lambda: program.advance[(1,)](program.numbers(offset), values, out, BLOCK=16)  # noqa: E731
        return replayed(program, tmp_path / name, launch)[1].spec.launch["recording"]

    assert gather("first", 1, 0) == gather("other values", 5, 0) != gather("another index", 1, 9)
