"""`engines.autotune` and `engines.tunable`, with real kernels under Triton's interpreter."""

import functools
import gc
import itertools
import logging
import os
import random
import subprocess
import sys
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
from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.core.rules import parse_rule
from kernelpick.core.snapshot import Snapshot
from kernelpick.core.target import CPU
from kernelpick.core.values import Candidate, Values
from kernelpick.core.winners import Promotion, Subject, Winner
from kernelpick.engines import autotune, tunable
from kernelpick.engines.decorator.space import ConfigSpace
from kernelpick.kernels import hardware
from kernelpick.kernels.source import kernel_source_of
from kernelpick.resolver import Resolver
from kernelpick.resolver.tally import Tally
from kernelpick.tuner.worker.check import Case
from tests import in_process
from tests.harness import ROOT, run, write_campaign
from tests.test_docs import blocks

EXAMPLE = {"tokens": 20, "MODE": "plain", "dtypes": "fp32-fp32"}
FAMILY = Values(MODE="plain", dtypes="fp32-fp32")


def add(X, Out, M, MODE: tl.constexpr, BLOCK: tl.constexpr):
    """Out += X. A block of 64 is planted to leave out the last element."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < M - BLOCK // 64
    tl.atomic_add(Out + places, tl.load(X + places, mask=inside), mask=inside)


def configs(*blocks, **options):
    return [triton.Config({"BLOCK": block}, **options) for block in blocks]


def decorated(listed=(8, 16, 32), inner=lambda kernel: kernel, **options):
    listed = configs(*listed) if isinstance(listed, tuple) else listed
    return autotune(listed, ["M", "MODE"], **options)(inner(InterpretedFunction(add)))


def launch(kernel, x, out, mode="plain"):
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), MODE=mode)


def block_at(kernel, tokens, dtype=torch.float32, mode="plain"):
    x, out = torch.randn(tokens, dtype=dtype), torch.zeros(tokens, dtype=dtype)
    launch(kernel, x, out, mode)
    assert torch.equal(out, x)
    return kernel.best_config.kwargs["BLOCK"]


def op_of(kernel, call=None, **options):
    def usual(shape, new):
        launch(kernel, torch.randn(shape["tokens"]), torch.zeros(shape["tokens"]), shape["MODE"])

    return tunable(kernel, [EXAMPLE], **options)(call or usual)


def config_of(block):
    return Values(BLOCK=block, num_warps=4, num_ctas=1, num_stages=3)


def problem(op, block):
    return Case(op, EXAMPLE, "cpu", 0).check(functools.partial(op.variants[0].run, config_of(block))).problem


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


@pytest.mark.parametrize("reference", [None, lambda X, Out: {"Out": Out.double() + X}], ids=["default", "reference"])
def test_the_check_finds_a_wrong_config(reference):
    op = op_of(decorated((8, 32, 64)), reference=reference)
    assert list(op.spec.variants) == ["against_reference" if reference else "against_default"]
    assert problem(op, 32) is None
    assert "Out is off by" in problem(op, 64)


@pytest.mark.parametrize("reference", [None, lambda X, Out: {"Out": Out + X}], ids=["default", "reference"])
@pytest.mark.parametrize("places", [(slice(0, 20), slice(0, 20)), (slice(1, 21), slice(30, 50))], ids=["same", "apart"])
def test_arguments_that_share_memory_still_do_in_a_check(reference, places):
    kernel = decorated((8, 32, 64))

    def call(shape, new):
        both = new.normal((50,), torch.float32)
        launch(kernel, *(both[place] for place in places))

    op = op_of(kernel, call, reference=reference)
    assert problem(op, 32) is None
    assert "is off by" in problem(op, 64)


def test_an_accumulator_that_the_launcher_leaves_uninitialised_is_refused():
    kernel = decorated(reset_to_zero=["Out"])

    def call(shape, new):
        launch(kernel, torch.randn(20), torch.empty(20))

    assert "not finite" in problem(op_of(kernel, call, reference=lambda X: {"Out": X}), 8)
    with pytest.raises(KernelpickError, match=r"no output to check|NaN"):
        problem(op_of(kernel, call), 8)


def test_scratch_may_be_written():
    kernel = decorated()
    assert "Out is an input, and was changed" in problem(op_of(kernel, reference=lambda X: {"X": X}), 8)
    assert problem(op_of(kernel, reference=lambda X: {"X": X}, scratch=["Out"]), 8) is None


def test_timed_launches_run_between_the_hooks():
    def after_three(**options):
        op = op_of(decorated(**options))
        arguments = op.inputs(EXAMPLE, kernels.Inputs("cpu"))
        for _ in range(3):
            op.variants[0].run.repeatable(config_of(16), *arguments.values())
        return round((arguments["Out"] / arguments["X"]).mean().item())

    assert [after_three(), after_three(reset_to_zero=["Out"]), after_three(restore_value=["Out"])] == [3, 1, 0]
    heard = []
    after_three(
        pre_hook=lambda args: heard.append(args["BLOCK"]), post_hook=lambda _, exception: heard.append(exception)
    )
    assert heard == [16, None] * 3


def test_nothing_is_launched_on_tensors_without_storage():
    """On a GPU that would be a launch on null pointers, in the process that measures."""
    kernel = decorated()
    theirs = triton.autotune(configs(8, 16), ["M"], do_bench=pytest.fail)(InterpretedFunction(add))

    def call(shape, new):
        x = new.normal((shape["tokens"],), torch.float32)
        InterpretedFunction(add)[(1,)](x, x, 1, "plain", 8)
        launch(theirs, x, x)
        launch(kernel, x, x, "earlier")
        launch(kernel, x, x.clone())

    assert op_of(kernel, call).inputs(EXAMPLE, kernels.Inputs("meta"))["Out"].is_meta
    assert block_at(kernel, 3) == 8


def test_a_heuristic_that_reads_values_is_not_blamed_on_the_configs():
    """The compiler leaves an op whose inputs fail to the process that measures."""
    kernel = decorated(inner=triton.heuristics({"MODE": lambda args: args["X"].max().item() > 0}))
    op = tunable(kernel, [{"tokens": 20, "dtypes": "fp32-fp32"}])(
        lambda shape, new: kernel[(3,)](torch.ones(20), torch.zeros(20), 20)
    )
    with pytest.raises(RuntimeError, match="meta"):
        op.inputs(op.examples[0], kernels.Inputs("meta"))
    assert op.inputs(op.examples[0], kernels.Inputs("cpu"))["X"].sum() == 20


def test_pruning_stays_out_of_timed_launches():
    """They are captured in a graph, where a function that reads a tensor would fail."""
    pruned = []
    op = op_of(decorated(prune_configs_by={"early_config_prune": lambda listed, _, **k: pruned.append(1) or listed}))
    arguments = op.inputs(EXAMPLE, kernels.Inputs("cpu"))
    for run_once in (op.variants[0].run, op.variants[0].run.repeatable):
        run_once(config_of(16), *arguments.values())
    assert pruned == [1]


def test_a_launch_in_a_backward_pass_is_found(device):
    """For a GPU's tensors, autograd would run it on a thread of its own."""
    kernel = autotune(configs(8, 16), ["M", "MODE"])((InterpretedFunction if device == "cpu" else triton.jit)(add))

    def backward(gradient):
        assert not torch.autograd.is_multithreading_enabled()
        launch(kernel, gradient, torch.zeros_like(gradient))

    def call(shape, new):
        y = new.normal((20,), torch.float32).requires_grad_() * 2
        y.register_hook(backward)
        y.backward(torch.ones_like(y))

    assert op_of(kernel, call).inputs(EXAMPLE, kernels.Inputs(device))["X"].sum() == 20


def test_a_function_that_launches_another_shape_is_told_which():
    kernel = decorated()
    op = op_of(kernel, lambda shape, new: launch(kernel, torch.ones(7), torch.ones(7, dtype=torch.float64)))
    with pytest.raises(KernelpickError, match="with dtypes=fp32-fp64 tokens=7, not dtypes=fp32-fp32 tokens=20"):
        problem(op, 8)
    with pytest.raises(KernelpickError, match="never launched"):
        problem(op_of(kernel, lambda shape, new: None), 8)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: autotune(configs(8), ["M"])(add), "above @triton.jit"),
        (lambda: autotune(configs(8), ["M"])(decorated()), "autotuned already"),
        (lambda: decorated([{"BLOCK": 8}]), "triton.Config"),
        (lambda: decorated(tokens="N"), "unknown argument 'N'"),
        (lambda: block_at(decorated(tokens="MODE"), 1), "cannot be tokens"),
        (lambda: tunable(add, [EXAMPLE]), "needs a kernel that has"),
        (lambda: tunable(decorated(), [{"tokens": 1}]), "must give tokens, MODE, dtypes"),
        (lambda: tunable(decorated(), [EXAMPLE], cold=["W"]), "unknown argument 'W'"),
        (lambda: tunable(decorated(), [EXAMPLE], tolerance=0.01), "tolerance must be a Tolerance"),
        (lambda: tunable(decorated(), EXAMPLE), "examples is a list"),
        (lambda: tunable(decorated(), [EXAMPLE, EXAMPLE | {"MODE": 1}])(print), "keep one kind"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_a_space_admits_exactly_the_listed_configs():
    draw, forms = random.Random(0), set()
    axes = {"A": [16, 32, 64, 128], "B": [1, 2, 3, None, 0.5], "target": ["x", "it's"], "D": [0, 1, 2, 3, 4, 5, 6, 7]}
    product = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    lists = [draw.sample(product, count) for count in (1, 1, 2, 3, 5, 8, 20, 40, 160, 319, 320)]
    for rows in [*lists, [row for row in product if row["A"] * row["D"] < 200]]:
        listed = [triton.Config(row) for row in rows]
        space = ConfigSpace(listed)
        every = itertools.product(*(param.values for param in space.params.values()))
        scopes = (Values(zip(space.params, values, strict=True)) for values in every)
        admitted = [space.configs[scope] for scope in scopes if parse_rule(space.rule).holds(scope)]
        assert sorted(map(id, admitted)) == sorted(map(id, listed))
        forms.add("config" in space.params)
    assert forms == {True, False}
    assert "config" not in space.params


def test_the_source_hash_follows_the_kernel_and_not_its_configs(tmp_path):
    def hashed(number, blocks="8", options="", body="1"):
        path = tmp_path / f"k{number}.py"
        path.write_text(
            f"import triton\n@triton.autotune(\n    [triton.Config({{'B': b}}) for b in [{blocks}]], key=[]\n)\n"
            f"@triton.jit(\n{options})\ndef k(X, B):\n    helper(X)\n@triton.jit\ndef helper(X):\n    return {body}\n"
        )
        exec(compile(path.read_text(), path, "exec"), scope := {"__name__": "user"})
        return kernel_source_of(scope["k"].base_fn, [])

    assert hashed(0) == hashed(1, blocks="8, 16")
    assert len({hashed(2), hashed(3, body="2"), hashed(4, options="do_not_specialize=['X']")}) == 3


def test_the_documented_kernel_is_tuned_and_served(tmp_path, db, device):
    """Without its reference, so that the labels are seen too. It is served with none of the tuner's packages."""
    text = "\n".join(blocks(ROOT / "docs" / "your-kernel.md", "python"))
    (module := tmp_path / "my_kernel.py").write_text(text.replace("    reference=", "    # reference="))
    mode = {"TRITON_INTERPRET": str(int(device == "cpu"))}
    workload = {"op": "triton.scale_rows", "shape": {"N": 16}, "tokens": [4], "space": {"num_warps": 2}}
    where = ("--module", module, "--db", db, "--devices", "cpu" if device == "cpu" else 0)
    printed = run("tune", write_campaign(tmp_path, workload), *where, **mode).stdout
    assert "vs default" in printed
    assert "checked against the default config's output" in printed
    in_process.run("export", "--format", "snapshot", "-o", tmp_path / "winners.json", "--db", db)
    script = (
        "import sys, kernelpick.engines; assert 'torch' not in sys.modules\n"
        f"from my_kernel import *; x = torch.randn(4, 16, device='{device}')\n"
        "assert torch.equal(scaled(x, x[:, 0].clone()), x * x[:, :1])\n"
        "assert not {'optuna', 'sqlalchemy', 'pydantic', 'yaml', 'kernelpick.tuner'} & set(sys.modules)\n"
        "choice = scale_rows.choice; print(choice.match, choice.evidence, choice.variant, choice.stale)"
    )
    environment = os.environ | mode | {"KERNELPICK_SOURCE": str(tmp_path / "winners.json")}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout == "exact measured against_default False\n", done.stderr


@pytest.mark.gpu
def test_an_untuned_shape_is_captured_in_a_graph():
    kernel = autotune(configs(8, 16), ["M", "MODE"], reset_to_zero=["Out"])(triton.jit(add))
    x, out, graph = torch.ones(33, device="cuda"), torch.zeros(33, device="cuda"), torch.cuda.CUDAGraph()
    launch(kernel, x[:5], out)
    with torch.cuda.graph(graph):
        launch(kernel, x, out)
    graph.replay()
    assert out.tolist() == [2] * 5 + [1] * 28
