"""`kernelpick screen`, with the real compiler, and the search spaces of each back end."""

import pytest

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.snapshot.winners import Subject
from kernelpick.core.values import Values
from kernelpick.store import Store
from kernelpick.tuner.campaign.plan import FamilyPlan
from kernelpick.tuner.workflows.screening import FIGURES, candidates_of
from tests.support import harness
from tests.support.harness import write_campaign
from tests.support.in_process import run, run_json

KIMI = {"op": "router_projection", "shape": {"hidden": 7168, "experts": 896}, "tokens": [1]}
UNBUILDABLE = """
import dataclasses, os
from kernelpick.kernels import Variant, kernel
from kernelpick.kernels.authoring.launch import tl
from kernelpick.kernels.ops import gemm

@kernel()
def fill(Out, SIZE: tl.constexpr):
    tl.store(Out + tl.arange(0, SIZE), 0)

def run(config, x, weight, bias, out):
    if config["size"] == 0:
        os.abort()
    fill((1, 1, 1), out, SIZE=config["size"], num_stages=config["num_stages"])

ODD = dataclasses.replace(
    gemm.OP, name="odd", variants=[*gemm.OP.variants, Variant("fill", run, {"size": [0, 3, 64], "num_stages": [1, 2]})]
)
"""


def test_candidates_are_recorded_with_what_they_need_and_not_compiled_again(db, tmp_path):
    screen = ("screen", write_campaign(tmp_path, KIMI), "--target", "gfx950", "--limit", 4, "--db", db)
    report = run_json(*screen)
    rows = report["candidates"]
    assert {row["variant"] for row in rows} == {"wave_rows", "wave_slices", "matrix_unit"}
    assert len(rows) == 4 < report["total"]
    assert all(isinstance(row[figure], int | float) for row in rows for figure in FIGURES)
    assert (rows[0]["config"]["experts_per_wave"], rows[0]["lds_bytes"], rows[0]["occupancy"]) == (1, 0, 8)
    assert run_json(*screen) == report
    # A campaign on the real device finds them, though its torch and ROCm are others.
    toolchain = Values(triton=report["triton"], torch="2.10.0", rocm="7.2.53211")
    subject = Subject(KIMI["op"], shipped().ops[KIMI["op"]].family(KIMI["shape"]), parse_target("mi355x"), toolchain)
    with Store(db) as store:
        assert len(store.builds(subject)) == 4


@pytest.mark.parametrize(("target", "status"), [("gfx942", "too_large"), ("gfx950", "ok"), ("sm_90", "ok")])
def test_lds_is_judged_for_the_target(db, tmp_path, target, status):
    candidate = "matrix_unit block_m=16 block_n=128 block_k=256 num_stages=2 num_warps=8 split_k=1"
    arguments = ("screen", write_campaign(tmp_path, KIMI), "--target", target, "--candidate", candidate, "--db", db)
    (row,) = run_json(*arguments)["candidates"]
    assert (row["status"], row["lds_bytes"] > 65536) == (status, True)
    assert ("has 65536" in row["reason"]) == (status == "too_large")


def test_it_says_why_a_candidate_is_dropped(db, tmp_path):
    (tmp_path / "odd.py").write_text(UNBUILDABLE)
    workload = {"op": "odd", "shape": {"n": 64, "k": 64}, "tokens": [1], "variants": ["fill"]}
    report = run_json(
        "screen", write_campaign(tmp_path, workload), "--target", "gfx942", "--module", tmp_path / "odd.py", "--db", db
    )
    by_size = {size: [r for r in report["candidates"] if r["config"].get("size") == size] for size in (0, 3, 64)}
    assert [(r["status"], "SIGABRT" in r["reason"]) for r in by_size[0]] == [("compile_error", True)] * 2
    assert [(r["status"], "power of 2" in r["reason"]) for r in by_size[3]] == [("compile_error", True)] * 2
    assert [r["status"] for r in by_size[64]] == ["ok", "duplicate"]


@pytest.mark.parametrize(("target", "instruction"), [("mi355x", "buffer_load_dwordx4"), ("h100", "LDG.E.128")])
def test_asm(tmp_path, target, instruction):
    assert instruction in run("screen", write_campaign(tmp_path, KIMI), "--target", target, "--asm").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "cpu"], "name a GPU target"),
        (["--target", "gfx95"], "unknown target 'gfx95'"),
        (
            ["--target", "gfx950", "--candidate", "matrix_unit kpack=2"],
            "unknown parameter of matrix_unit on gfx950 'kpack'",
        ),
        (["--target", "gfx950", "--candidate", "torch", "--asm"], "has no Triton kernel"),
    ],
)
def test_bad_input(tmp_path, options, message):
    assert message in run("screen", write_campaign(tmp_path, KIMI), *options, status=2).stderr


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gfx942", {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}),
        ("gfx950", {"waves_per_eu", "matrix_instr_nonkdim"}),
        ("gfx1151", {"waves_per_eu"}),
        ("sm_90", set()),
    ],
)
def test_each_back_end_searches_only_its_own_options(name, options):
    spec, target = shipped().ops[KIMI["op"]], parse_target(name)
    candidates = candidates_of(
        FamilyPlan(spec, spec.family(KIMI["shape"]), list(spec.variants), {}, {1: 1, 64: 1}), target, 0
    )
    searched = {parameter for candidate in candidates for parameter in candidate.config}
    assert searched & {"waves_per_eu", "matrix_instr_nonkdim", "kpack"} == options
    lanes = 64 if name.startswith("gfx9") else 32
    rows = [candidate.config for candidate in candidates if candidate.variant == "wave_rows"]
    assert min(config["block_k"] // config["num_warps"] for config in rows) == 8 * lanes


def test_a_shape_that_cannot_be_compiled_is_not_called_ok(db, tmp_path):
    workload = {**KIMI, "shape": {"hidden": 8_000_000, "experts": 8_000_000}, "tokens": [2**40]}
    done = run("screen", write_campaign(tmp_path, workload), "--target", "gfx950", "--limit", 1, "--db", db, status=2)
    assert "cannot compile router_projection" in done.stderr


@pytest.mark.thorough
def test_a_timeout_while_screening_is_reported_and_not_held_against_the_candidate(db, tmp_path):
    (tmp_path / "odd.py").write_text(
        UNBUILDABLE.replace("os.abort()", "__import__('time').sleep(float(os.environ['NAP']))").replace(
            "[0, 3, 64]", "[0]"
        )
    )
    workload = {"op": "odd", "shape": {"n": 64, "k": 64}, "tokens": [1], "variants": ["fill"]}
    screen = ("screen", write_campaign(tmp_path, workload, timeout="100ms"), "--target", "gfx942", "--db", db)
    screen += ("--module", tmp_path / "odd.py", "--candidate", "fill")
    assert harness.run_json(*screen, NAP="60")["candidates"][0]["status"] == "timeout"
    write_campaign(tmp_path, workload)
    assert harness.run_json(*screen, NAP="0", status=1)["candidates"][0]["status"] == "compile_error"
