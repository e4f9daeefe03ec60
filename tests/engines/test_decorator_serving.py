"""Launches under `engines.autotune`, with real kernels under Triton's interpreter."""

import gc
import logging
import timeit
import weakref
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources
from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpick import kernels
from kernelpick.core.errors import InputError
from kernelpick.core.hardware.target import CPU
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.values import Candidate, Values
from kernelpick.engines import autotune, tunable
from kernelpick.kernels import Tolerance
from kernelpick.kernels.runtime import hardware
from kernelpick.resolver import Resolver
from kernelpick.resolver.tally import Tally
from tests.support.decorated_kernel import EXAMPLE, add, block_at, config_of, configs, decorated, launch, op_of

FAMILY = Values(MODE="plain", dtypes="fp32-fp32")


@pytest.fixture
def serve(tmp_path):
    """Writes a snapshot in which blocks win ranges, and gives a resolver of it that counts."""

    def serve(kernel, *ranges, use=True):
        spec = op_of(kernel).spec
        variant = spec.variants["against_default"]
        winners = [
            Winner(low, high, Candidate(variant.name, config_of(block)), variant.source, {low: 1.0}, "measured")
            for low, high, block in ranges
        ]
        promotion = Promotion(Subject(spec.name, FAMILY, CPU, hardware.toolchain_for(CPU)), winners, [])
        (tmp_path / "winners.json").write_text(Snapshot([spec], [promotion]).to_json())
        resolver = Resolver(tmp_path / "winners.json")
        resolver._tally = Tally()
        if use:
            kernels.use_resolver(resolver)
        return resolver

    return serve


def counts(resolver):
    sent = []
    resolver._tally.report(resolver._is_hit, sent.extend)
    return sent


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_launch_follows_its_size_key_and_dtypes_and_counts_misses(serve):
    kernel = decorated(reset_to_zero=["X"], do_bench=pytest.fail, cache_results=True)
    resolver = serve(kernel, (1, 10, 16), (11, 40, 32))
    assert [block_at(kernel, tokens) for tokens in (1, 10, 11, 11)] == [16, 16, 32, 32]
    assert (kernel.choice.match, kernel.choice.variant, kernel.choice.stale) == ("exact", "against_default", False)
    assert [block_at(kernel, 11, torch.float64), block_at(kernel, 11, mode=0.5)] == [8, 8]
    assert sorted(
        (u.shape["MODE"], u.shape["dtypes"], u.shape["tokens"], u.hits, u.misses) for u in counts(resolver)
    ) == [
        ("0.5", "fp32-fp32", 11, 0, 1),
        ("plain", "fp32-fp32", 1, 1, 0),
        ("plain", "fp32-fp32", 10, 1, 0),
        ("plain", "fp32-fp32", 11, 2, 0),
        ("plain", "fp64-fp64", 11, 0, 1),
    ]


def test_an_update_is_held_until_it_is_adopted(serve):
    kernel = decorated()
    resolver = serve(kernel, (1, 40, 16))
    assert block_at(kernel, 5) == 16
    serve(kernel, (1, 40, 32), use=False)
    resolver.refresh()
    assert [block_at(kernel, 5), block_at(kernel, 6)] == [16, 16]
    assert kernels.adopt_update()
    assert block_at(kernel, 5) == 32


def test_heuristics_on_either_side_and_arguments_in_any_order(serve):
    hooked = []
    inner = triton.heuristics({"MODE": lambda args: f"block {args['BLOCK']}"})
    kernel = decorated(configs(8, 16, pre_hook=lambda args: hooked.append((args["M"], args["BLOCK"]))), inner)
    x, out = torch.ones(5), torch.zeros(5)
    outer = triton.heuristics({"M": lambda args: len(args["X"])})(kernel)
    outer[(1,)](x, out)
    outer[(1,)](x, out)
    kernel[(1,)](M=4, Out=out, X=x)
    assert out.tolist() == [3, 3, 3, 3, 2]
    assert hooked == [(5, 8), (5, 8), (4, 8)]
    held = weakref.ref(x)
    del x
    gc.collect()
    assert held() is None


@pytest.mark.parametrize("left", [configs(8, 32), [*configs(8, 32), *configs(16, num_warps=8)]], ids=["value", "pair"])
def test_a_winner_that_left_the_list_gives_way_with_one_warning(serve, caplog, left):
    resolver = serve(decorated(), (1, 10, 16), (11, 40, 32))
    kernel = decorated(left)
    assert [block_at(kernel, tokens) for tokens in (1, 2, 2, 11)] == [8, 8, 8, 32]
    assert not kernel.choice.stale
    (warning,) = warnings(caplog)
    assert "no longer among its configs" in warning
    assert sum(usage.misses for usage in counts(resolver)) == 3


def test_winners_lapse_with_one_warning_when_the_configs_gain_a_parameter(serve, caplog):
    serve(decorated(), (1, 40, 16))
    kernel = decorated(configs(8, 16, maxnreg=64))
    assert [block_at(kernel, 1), block_at(kernel, 2), len(warnings(caplog))] == [8, 8, 1]


def test_a_config_that_will_not_launch_gives_way_with_one_warning(serve, caplog):
    tried = []

    def fits(args):
        tried.append(args["BLOCK"])
        if args["BLOCK"] != 16:
            raise OutOfResources(2, 1, "shared memory")

    kernel = decorated(configs(8, 16, 32, pre_hook=fits))
    serve(kernel, (1, 40, 32))
    assert [block_at(kernel, tokens) for tokens in (1, 1, 2)] == [16, 16, 16]
    assert (tried, kernel.choice.match) == ([32, 8, 16, 16, 16], "default")
    assert len(warnings(caplog)) == 1
    with pytest.raises(OutOfResources):
        block_at(decorated(configs(8, 32, pre_hook=fits)), 1)


def test_pruning_settles_the_default_and_overrules_a_winner(serve):
    def early(listed, named, **rest):
        return [config for config in listed if config.kwargs["BLOCK"] <= max(named["M"], 8)]

    kernel = decorated((32, 16, 8), prune_configs_by={"early_config_prune": early})
    serve(kernel, (1, 40, 16))
    assert [block_at(kernel, 9), block_at(kernel, 40), block_at(kernel, 40, mode="other")] == [8, 16, 32]
    modelled = decorated(prune_configs_by={"perf_model": lambda BLOCK, **rest: -BLOCK, "top_k": 1}, name="modelled")
    assert block_at(modelled, 9) == 32
    assert op_of(kernel).spec.default(EXAMPLE, CPU).variant == "against_default.first_unpruned"


def idle(run=lambda *args, **kwargs: None):
    """In a kernel's place, so that only the decorator's own work is left."""
    return SimpleNamespace(fn=add, arg_names=["X", "Out", "M", "MODE", "BLOCK"], run=run)


def test_a_choice_says_when_its_winner_was_pruned(serve):
    kernel = decorated(prune_configs_by={"early_config_prune": lambda listed, named, **rest: listed[:2]})
    resolver = serve(kernel, (1, 40, 32))
    assert block_at(kernel, 1) == kernel.choice.config["BLOCK"] == 8
    assert (kernel.choice.match, kernel.choice.latency_us) == ("default", None)
    assert [usage.misses for usage in counts(resolver)] == [0]


def test_a_model_is_not_asked_when_it_would_prune_nothing():
    assert block_at(decorated(prune_configs_by={"perf_model": pytest.fail, "top_k": 3}), 9) == 8


@pytest.mark.parametrize("value", [None, 0.5, -1, tl.float16])
def test_a_key_that_is_only_named_like_a_size_is_a_field(value):
    def mark(X, T: tl.constexpr, BLOCK: tl.constexpr):
        tl.store(X, BLOCK)

    kernel, x = autotune(configs(8, 16), ["T"])(InterpretedFunction(mark)), torch.zeros(1)
    kernel[(1,)](x, value)
    op = tunable(kernel, [{"tokens": 1, "T": value, "dtypes": "fp32"}])(lambda shape, new: kernel[(1,)](x, shape["T"]))
    assert op.inputs(op.examples[0], kernels.Inputs("cpu"))["X"].tolist() == [8]


def test_tensors_inside_descriptors_and_tuples_count_among_the_dtypes(serve):
    kernel = autotune(configs(8, 16), ["M", "MODE"])(idle())
    resolver = serve(kernel, (1, 40, 16))
    for dtype in (torch.float32, torch.float16, torch.float32):
        x = torch.ones(16, dtype=dtype)
        kernel[(1,)](TensorDescriptor.from_tensor(x, [16]), (x, 1), 1, MODE="plain")
        assert kernel.best_config.kwargs["BLOCK"] == (16 if dtype == torch.float32 else 8)
    assert sorted(usage.shape["dtypes"] for usage in counts(resolver)) == ["fp16-fp16", "fp32-fp32"]


def test_warmup_compiles_each_winner_and_launches_none(serve):
    serve(decorated(), (1, 10, 32), (11, 40, 8))
    kernel = autotune(configs(8, 16, 32), ["M", "MODE"])(idle(run=lambda *a, **k: (k["BLOCK"], k["warmup"])))
    assert kernel.warmup(torch.float32, torch.float32, 5, "plain", grid=(1,)) == [(8, True), (32, True)]


def test_a_repeated_launch_takes_less_host_time_than_tritons():
    ours = autotune(configs(8, 16), ["M", "MODE"])(idle())
    theirs = triton.autotune(configs(8, 16), ["M", "MODE"], do_bench=lambda run, quantiles: [1, 1, 1])(idle())
    x, best = torch.ones(1), {}
    for kernel in (ours, theirs) * 15:
        took = timeit.timeit(lambda kernel=kernel: kernel[(1,)](x, x, 1, MODE="plain"), number=100)
        best[kernel] = min(took, best.get(kernel, 1))
    assert best[ours] < best[theirs]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: autotune(configs(8), ["M"])(add), "above @triton.jit"),
        (lambda: autotune(configs(8), ["M"])(decorated()), "autotuned already"),
        (lambda: decorated([{"BLOCK": 8}]), "triton.Config"),
        (lambda: decorated(tokens="N"), "unknown argument 'N'"),
        (lambda: block_at(decorated(tokens="MODE"), 1), "cannot be tokens"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


@pytest.mark.gpu
def test_an_untuned_shape_is_captured_in_a_graph():
    kernel = autotune(configs(8, 16), ["M", "MODE"], reset_to_zero=["Out"])(triton.jit(add))
    x, out, graph = torch.ones(33, device="cuda"), torch.zeros(33, device="cuda"), torch.cuda.CUDAGraph()
    launch(kernel, x[:5], out)
    with torch.cuda.graph(graph):
        launch(kernel, x, out)
    graph.replay()
    assert out.tolist() == [2] * 5 + [1] * 28


def test_a_change_of_contract_makes_winners_stale_and_a_change_of_kernel_is_no_change_of_contract():
    def described(kernel, **options):
        return op_of(kernel, **options).spec.variants["against_default"]

    usual = described(decorated())
    assert described(decorated((8, 16))).source == usual.source
    for changed in ({"tolerance": Tolerance(1e-3, 1e-3)}, {"call": lambda shape, new: None}):
        assert "inputs or tolerance have changed" in described(decorated(), **changed).change_since(usual.source)


def test_a_winner_whose_grid_is_too_large_gives_way_at_that_size_alone(serve, monkeypatch):
    def as_cuda(kernel, *args, grid, **kwargs):
        if grid(kwargs)[1] > 65535:
            raise RuntimeError("Triton Error [CUDA]: invalid argument")

    monkeypatch.setattr(InterpretedFunction, "run", as_cuda)
    serve(kernel := decorated((32, 8)), (1, 10**6, 8))
    blocks = []
    for tokens, rows in ((9, 9), (9, 10**6), (10, 10)):
        kernel[lambda meta, rows=rows: (1, rows // meta["BLOCK"])](torch.ones(1), torch.ones(1), tokens, MODE="plain")
        blocks.append(kernel.best_config.kwargs["BLOCK"])
    assert blocks == [8, 32, 8]


@pytest.mark.parametrize("top_k", [0, -3, 2.5, "2"])
def test_a_top_k_that_means_nothing_is_named(top_k, caplog):
    kernel = decorated(prune_configs_by={"perf_model": lambda BLOCK, **_: 1 / BLOCK, "top_k": top_k})
    assert f"ignoring top_k={top_k!r}" in caplog.text
    assert block_at(kernel, 20) == 8


def test_a_triton_op_can_wrap_it():
    kernel = decorated()

    @torch.library.triton_op("kernelpick_tests::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        launch(torch.library.wrap_triton(kernel), x, out := torch.zeros_like(x))
        return out

    assert copy(torch.ones(20)).equal(torch.ones(20)) and kernel.choice.match == "default"
    assert not isinstance(kernel, triton.runtime.Autotuner)  # Or torch.compile would benchmark its configs.
