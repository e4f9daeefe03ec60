"""The op for AITER's Triton blockscale GEMM, on AITER's real files."""

import json
import math
import shutil

import pytest
import triton.language as tl

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.values import Candidate, Values
from kernelpick.engines.aiter.triton_gemm import files
from kernelpick.engines.aiter.triton_gemm.definition import make_op
from kernelpick.engines.aiter.triton_gemm.source import KERNEL, NAME, loader
from kernelpick.store import Store
from kernelpick.tuner import Campaign, Workload
from kernelpick.tuner.child.compiler import Compiler
from kernelpick.tuner.child.jobs import BuildJob
from kernelpick.tuner.workflows.tuning import run_campaign
from tests.support import real_aiter
from tests.support.engine_files import write
from tests.support.in_process import run, run_json
from tests.support.kernel_checks import INTERPRETED, assert_matches_reference
from tests.support.simulated import Device, fleet_of

SHAPE = {"N": 7168, "K": 2048}  # AITER has a file for it on gfx950.
FILE = f"triton/gemm/gfx950-{KERNEL}-N=7168-K=2048.json"
SIZES = [1, 2, 4, 5, 16, 17, 32, 33, 50, 64, 65, 128, 129, 256, 257, 8192, 8193, 10**6]


@pytest.fixture
def root():
    return real_aiter.source() / "aiter"


def tune(root, db, target):
    """A row tile of 16 wins up to 64 tokens, and AITER's own choice beyond."""

    def latency_us(config, shape):
        rows = config.get("BLOCK_SIZE_M")
        return 10 * math.ceil(shape["tokens"] / 16) * rows / 16 if rows else 60

    spec = make_op(root).spec
    space = {name: param.values[:1] for name, param in spec.variants["tuned"].params.items()}
    space |= {"BLOCK_SIZE_M": [16, 32], "num_stages": [3]}
    workload = Workload(op=NAME, shape=SHAPE, tokens=[32, 64, 256], space=space)
    with Store(db) as store:
        run_campaign(Campaign(workloads=[workload]), fleet_of(Device(spec, latency_us, target)), store)
    return spec.variants["tuned"].complete({"num_stages": 3}, parse_target(target)).config


def built_and_picked(root, folder):
    target, spec = parse_target("gfx950"), make_op(root).spec
    compiler, shapes = Compiler(print, [], target, 2**16), [spec.shape(SHAPE | {"tokens": 32})]
    builds = [compiler.run(BuildJob(NAME, variant.complete({}, target), shapes)) for variant in spec.variants.values()]
    from aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale import _get_config
    from aiter.ops.triton.utils import gemm_config_utils

    before = [_get_config(m, *SHAPE.values(), backend="triton")[0] for m in SIZES]
    gemm_config_utils.AITER_TRITON_CONFIGS_PATH = folder
    gemm_config_utils._get_gemm_config_cached.cache_clear()
    return builds, before, [_get_config(m, *SHAPE.values(), backend="triton")[0] for m in SIZES]


@pytest.mark.compiles
def test_it_compiles_and_aiters_own_loader_gives_our_winners_or_what_it_had(root, db, tmp_path, monkeypatch):
    won = tune(root, db, "mi355x")
    monkeypatch.setattr(files, "installed", lambda: root)
    assert run_json("export", "--format", "aiter", "-o", tmp_path / "out", "--db", db)["files"].count(FILE) == 1
    shutil.copy(root / f"ops/triton/configs/gemm/gfx950-{KERNEL}.json", tmp_path / "out/triton/gemm")
    answer, _ = real_aiter.call(tmp_path, built_and_picked, root, f"{tmp_path}/out/triton", AITER_TRITON_ONLY="1")
    builds, before, after = answer
    assert [(build.detail, build.resources["vgprs"] > 0) for build in builds] == [("", True)] * 2
    assert after == [dict(won) if 16 < m <= 64 else own for m, own in zip(SIZES, before, strict=True)]


def test_without_aiter_the_other_sizes_come_from_imported_files(root, db, tmp_path):
    won = tune(root, db, "mi355x")
    export = ["export", "--format", "aiter", "-o", tmp_path / "out", "--db", db]
    assert "Export where AITER is installed, or import them" in run(*export, status=2).stderr
    folder = "gfx950/triton/gemm/gemm_a8w8_blockscale"
    for name, stages in (("DEFAULT", 1), (f"{KERNEL}-N=7168-K=2048", 2)):
        entries = {"M_GEQ_512": {"num_stages": 9}, "any": {"num_stages": stages}}
        run("import", write(tmp_path / folder / f"{name}.json", entries), "--db", db)
        run(*export)
        table = json.loads((tmp_path / "out/triton" / folder / f"{KERNEL}-N=7168-K=2048.json").read_text())
        got = [table[key] for key in ("M_LEQ_16", "M_LEQ_64", "M_LEQ_256", "any")]
        assert got == [entries["any"], dict(won), entries["any"], entries["M_GEQ_512"]]


def test_nvidia_gets_a_default_file_and_no_option_of_amds(root, db, tmp_path, monkeypatch):
    tune(root, db, "h100")
    monkeypatch.setattr(files, "installed", lambda: root)
    run("export", "--format", "aiter", "-o", tmp_path, "--db", db)
    default, own = (tmp_path / f"triton/gemm/90-{KERNEL}{end}.json" for end in ("", "-N=7168-K=2048"))
    assert json.loads(default.read_text())["any"] == loader(root, lambda: parse_target("h100"))(10**6, 8, 128)
    assert "waves_per_eu" not in own.read_text() + default.read_text()


@pytest.mark.interpreted
@pytest.mark.skipif(not INTERPRETED, reason="runs under Triton's interpreter")
@pytest.mark.parametrize("config", [None, {}, {"NUM_KSPLIT": 3, "BLOCK_SIZE_N": 256}], ids=["aiter", "whole", "split"])
def test_aiters_kernel_matches_the_reference(root, config, monkeypatch):
    monkeypatch.setattr(tl, "assume", lambda condition: None)  # One of AITER's is false without a split.
    op = make_op(root, lambda: parse_target("gfx950"))
    candidate = op.spec.variants["tuned"].complete(config or {}, parse_target("gfx950"))
    shape = op.spec.shape({"tokens": 19, "N": 200, "K": 384})
    assert_matches_reference(op, Candidate("aiter", Values()) if config is None else candidate, shape, "cpu")
