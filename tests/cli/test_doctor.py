"""`kernelpick doctor` and `kernelpick selftest`."""

import json
from dataclasses import replace

import pytest

from kernelpick.cli.diagnosis import Facts, diagnose
from kernelpick.kernels.registry import builtin_ops
from tests.support import harness
from tests.support.in_process import run

HEALTHY = Facts(
    torch="2.10.0+rocm7.2.4",
    rocm="7.2.53211",
    triton="3.6.0",
    kfd="ok",
    render_nodes_usable=True,
    amd_on_bus=True,
    devices=[{}],
)
WRONG_OP = """
import dataclasses
from kernelpick.kernels import Variant
from kernelpick.kernels.ops import gemm

LAZY = dataclasses.replace(
    gemm.OP,
    name="lazy",
    variants=[*gemm.OP.variants, Variant("idle", lambda *arguments: None)],
    examples=[{"tokens": 1, "n": 8, "k": 8}],
)
"""


def test_a_healthy_rocm_machine_has_nothing_to_fix():
    assert diagnose(HEALTHY) == []


@pytest.mark.parametrize(
    ("change", "problem", "fix"),
    [
        ({"rocm": None, "cuda": "13.0", "devices": []}, "AMD GPU, but torch is a CUDA build", "rocm/pytorch"),
        ({"torch": None, "torch_error": "No module named 'torch'"}, "torch cannot be imported", "rocm/pytorch"),
        ({"triton": None}, "Triton cannot be imported", "not PyPI's"),
        ({"triton": "3.4.0"}, "outside 3.6 to 3.9", "selftest"),
        ({"torch": "2.9.1"}, "older than 2.10", "rocm/pytorch"),
        ({"kfd": "denied", "devices": []}, "cannot open /dev/kfd", "render"),
        ({"render_nodes_usable": False, "devices": []}, "renderD", "--group-add"),
        ({"kfd": "absent", "devices": []}, "no /dev/kfd", "--device /dev/kfd"),
        ({"devices": []}, "torch sees no GPU", "rocminfo"),
        ({"environment": {"HIP_VISIBLE_DEVICES": ""}, "devices": []}, "hides every GPU", "unset HIP_VISIBLE_DEVICES"),
        (
            {"environment": {"ROCR_VISIBLE_DEVICES": "4,5", "HIP_VISIBLE_DEVICES": "4,5"}, "devices": []},
            "counts within the 2 that ROCR_VISIBLE_DEVICES=4,5 leaves",
            "indices below 2",
        ),
        ({"environment": {"TRITON_INTERPRET": "1"}}, "TRITON_INTERPRET", "unset"),
    ],
)
def test_each_usual_fault_is_named_once_with_its_fix(change, problem, fix):
    (fault,) = [found for found in diagnose(replace(HEALTHY, **change)) if found.fault]
    assert problem in fault.problem
    assert fix in fault.fix


def test_hiding_some_gpus_or_having_none_is_advice():
    for facts in (replace(HEALTHY, environment={"ROCR_VISIBLE_DEVICES": "2"}), Facts(torch="2.13.0+cpu")):
        assert {problem.fault for problem in diagnose(facts)} == {False}


def test_doctor_reports_this_machine():
    import torch

    report = harness.run_json("doctor")
    assert (report["torch"], len(report["devices"])) == (torch.__version__, torch.cuda.device_count())


def test_selftest_checks_or_accounts_for_every_variant(device, tmp_path):
    run("selftest", "-o", tmp_path / "report.json", "--samples", 1, "--devices", "cpu" if device == "cpu" else 0)
    report = json.loads((tmp_path / "report.json").read_text())
    variants = {(op.name, name) for op in builtin_ops().values() for name in op.runs}
    checks = [check for check in report["checks"] if "." not in check["op"]]  # The others come with an engine.
    assert {(check["op"], check["variant"]) for check in checks} == variants
    passed = {(check["op"], check["variant"]) for check in checks if check["status"] == "ok"}
    compiled = {(op, name) for op, name in variants if builtin_ops()[op].spec.variants[name].compiles}
    peers = {(op.name, variant.name) for op in builtin_ops().values() for variant in op.variants if variant.needs}
    fallbacks = {("moe_gate_up", "torch"), ("moe_down", "torch")}  # They support only what no kernel does.
    assert passed - peers == variants - (fallbacks if device == "cuda" else compiled) - peers
    assert report["passed"]
    assert report["machine"]["torch"]


def test_selftest_fails_on_a_wrong_variant(tmp_path):
    (tmp_path / "lazy.py").write_text(WRONG_OP)
    arguments = ("-o", tmp_path / "report.json", "--samples", 1, "--devices", "cpu", "--module", tmp_path / "lazy.py")
    assert "incorrect: idle()" in run("selftest", *arguments, "--only", "lazy", status=1).stdout
    assert not json.loads((tmp_path / "report.json").read_text())["passed"]
