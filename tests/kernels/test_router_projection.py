import random

import pytest
import torch

from kernelpick import kernels
from kernelpick.core import InputError
from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.values import Candidate, Values
from kernelpick.kernels.ops.router_projection import OP
from kernelpick.kernels.runtime import hardware
from kernelpick.resolver import Resolver
from tests.support.harness import golden
from tests.support.kernel_checks import assert_matches_reference, compilations, sample_candidates, target_for

KIMI = {"hidden": 7168, "experts": 896}


def operands(device, tokens, hidden, experts, seed=0):
    arguments = OP.inputs(
        OP.spec.shape({"tokens": tokens, "hidden": hidden, "experts": experts}), kernels.Inputs(device, seed)
    )
    return arguments["x"], arguments["weight"]


def assert_close(logits, x, weight, rounded=True):
    tolerance = OP.tolerance({"round_to_bf16": rounded, "hidden": x.shape[1]})
    assert tolerance.compare(logits, OP.reference(x=x, weight=weight)["out"]).problem is None


@pytest.mark.parametrize("name", ["router_projection_0", "router_projection_1"])
@pytest.mark.parametrize("rounded", [True, False])
def test_golden_vectors_for_the_function_and_every_variant(device, name, rounded):
    vectors = golden(name, device)
    x, weight, wanted = vectors["x"], vectors["w"], vectors["logits_rounded" if rounded else "logits_fp32"]
    shape = OP.spec.shape({"tokens": len(x), "hidden": x.shape[1], "experts": len(weight), "round_to_bf16": rounded})
    results = [kernels.router_projection(x, weight, round_to_bf16=rounded)]
    for candidate in sample_candidates(OP, shape, target_for(device), 2):
        results.append(torch.full_like(wanted, torch.nan))
        OP.runs[candidate.variant](candidate.config, x, weight, results[-1], rounded)
    for logits in results:
        if rounded:
            assert torch.equal(logits, logits.bfloat16().float())
            torch.testing.assert_close(logits, wanted, rtol=2**-7, atol=0)
        else:
            torch.testing.assert_close(logits, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())


@pytest.mark.parametrize(("tokens", "hidden", "experts"), [(1, 1, 1), (3, 1000, 37), (37, 2880, 130)])
def test_variants_on_sizes_that_no_tile_divides(device, tokens, hidden, experts):
    for rounded in (True, False):
        shape = OP.spec.shape({"tokens": tokens, "hidden": hidden, "experts": experts, "round_to_bf16": rounded})
        for candidate in sample_candidates(OP, shape, target_for(device), 3):
            assert_matches_reference(OP, candidate, shape, device)


def test_zero_tokens_give_an_empty_result(device):
    x, weight = operands(device, 0, 64, 8)
    logits = kernels.router_projection(x, weight)
    assert (logits.shape, logits.dtype, logits.device) == ((0, 8), torch.float32, x.device)


@pytest.mark.parametrize("tokens", [1, 16])
def test_views_parameters_and_out(device, tokens):
    """In one process, so that a launch cached for aligned, dense tensors would be reused wrongly."""
    x, weight = operands(device, tokens, **KIMI)
    wide = torch.zeros(tokens, 7168 + 17, dtype=x.dtype, device=device)
    wide[:, 1:7169] = x
    out = torch.empty(tokens, 896, device=device)
    for view in (x, wide[:, 1:7169], x.T.contiguous().T, x):
        for rounded in (True, False):
            assert kernels.router_projection(view, torch.nn.Parameter(weight), rounded, out.fill_(torch.nan)) is out
            assert_close(out, x, weight, rounded)
    assert not out.requires_grad


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1.0]}, "x must be a torch.Tensor, got list"),
        ({"x": torch.ones(64, dtype=torch.bfloat16)}, r"x must have shape \[tokens, hidden\], got \[64\]"),
        ({"x": torch.ones(2, 64)}, "x must be torch.bfloat16, got torch.float32"),
        ({"weight": torch.ones(8, 32, dtype=torch.bfloat16)}, r"weight must have shape \[experts, 64\], got \[8, 32\]"),
        ({"weight": torch.ones(8, 64, dtype=torch.bfloat16, device="meta")}, "put them on one device"),
        ({"weight": torch.ones(0, 64, dtype=torch.bfloat16), "out": None}, "experts must be a whole number from 1"),
        ({"out": torch.zeros(2, 9)}, r"out must have shape \[2, 8\]"),
        ({"out": torch.zeros(2, 8, dtype=torch.bfloat16)}, "out must be torch.float32"),
        ({"out": torch.zeros(8, 2).T}, "out must be contiguous"),
        ({"round_to_bf16": "no"}, "round_to_bf16 must be True or False, got 'no'"),
    ],
)
def test_mismatched_arguments_are_refused_before_anything_is_written(change, message):
    x, weight = operands("cpu", 2, 64, 8)
    out = torch.zeros(2, 8)
    with pytest.raises(InputError, match=message):
        kernels.router_projection(**{"x": x, "weight": weight, "out": out, **change})
    assert not out.any()


def test_the_function_runs_what_the_resolver_chooses(tmp_path, monkeypatch):
    chosen = Candidate("torch", Values(order="weight_first", chunk=32, upcast=True))
    target = hardware.target_of(-1)
    subject = Subject(OP.name, OP.spec.family({"hidden": 64, "experts": 40}), target, hardware.toolchain_for(target))
    winner = Winner(2, 2, chosen, OP.spec.variants["torch"].source, {2: 1.0})
    (tmp_path / "s.json").write_text(Snapshot(shipped().ops.values(), [Promotion(subject, [winner])]).to_json())
    ran, run = [], OP.runs["torch"]
    monkeypatch.setitem(OP.runs, "torch", lambda config, *arguments: (ran.append(config), run(config, *arguments)))
    x, weight = operands("cpu", 2, 64, 40)
    kernels.router_projection(x, weight)
    kernels.use_resolver(Resolver(tmp_path / "s.json"))
    assert_close(kernels.router_projection(x, weight), x, weight)
    assert ran[0] != chosen.config
    assert ran[1] == chosen.config


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "family"), [(1, KIMI), (16, KIMI), (100, KIMI), (2, {"hidden": 1000, "experts": 37})]
)
def test_graph_replay_with_changed_inputs(tokens, family):
    x, weight = operands("cuda", tokens, **family)
    kernels.router_projection(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = kernels.router_projection(x, weight)
    for seed in (1, 2):
        x.copy_(operands("cuda", tokens, **family, seed=seed)[0])
        graph.replay()
        assert_close(logits, x, weight)


@pytest.mark.gpu
def test_each_choice_compiles_once_whatever_the_token_count():
    x, weight = operands("cuda", 300, **KIMI)
    resolver, target = Resolver(), hardware.target_of(0).name
    warmed = set()
    for tokens in random.Random(0).sample(range(1, 301), 300):
        choice = resolver.resolve(OP.name, target=target, tokens=tokens, **KIMI)
        with compilations() as compiled:
            assert_close(kernels.router_projection(x[:tokens], weight), x[:tokens], weight)
        assert not (compiled and (choice.variant, choice.config) in warmed)
        warmed.add((choice.variant, choice.config))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.zeros(2**31 // 7168 + 200, 7168, dtype=torch.bfloat16, device="cuda")
    x[-3:], weight = operands("cuda", 3, 7168, 16)
    out = torch.empty(len(x), 16, device="cuda")
    config = OP.spec.variants["matrix_unit"].complete({"block_m": 64, "split_k": 2}, target_for("cuda")).config
    OP.runs["matrix_unit"](config, x, weight, out, True)
    assert_close(out[-3:], x[-3:], weight)
