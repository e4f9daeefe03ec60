"""The op `vllm.triton_moe`. The tests of vLLM's real code need its Python files on the path, and nothing compiled."""

import itertools
import json
import random
import re
import subprocess
import sys

import pytest
import torch

from kernelpick.core.hardware.target import parse_target
from kernelpick.engines.vllm.triton_moe import problem
from kernelpick.engines.vllm.triton_moe.definition import make_op
from kernelpick.engines.vllm.triton_moe.fields import NAME
from kernelpick.engines.vllm.triton_moe.files import tuned_files
from kernelpick.engines.vllm.triton_moe.installation import installed
from kernelpick.engines.vllm.triton_moe.loader import Loader
from kernelpick.engines.vllm.triton_moe.op import OP
from kernelpick.engines.vllm.triton_moe.stand_ins import Platform
from kernelpick.kernels import Inputs
from scripts import fetch_vllm
from tests.support import real_vllm
from tests.support.harness import run_json, write_campaign
from tests.support.kernel_checks import assert_matches_reference, sample_candidates, target_for
from tests.support.mock_vllm import FAMILY, SPEC, promotion, snapshot_of, write_vllm

needs_vllm = pytest.mark.skipif(installed() is None, reason="needs vLLM's Python files")
MODULE = "kernelpick.engines.vllm.triton_moe.op"
SMALL = {"model_dim": 256, "inter_dim": 128}


@pytest.mark.parametrize("seed", range(30))
def test_the_sorting_holds_each_pair_once_under_its_expert_and_fits_vllms_length(seed):
    draw = random.Random(seed)
    experts, ranks = draw.choice([1, 2, 3, 8, 33]), draw.choice([1, 1, 2])
    sizes = {"tokens": draw.randint(1, 300), "top_k": draw.randint(1, min(8, experts * ranks))}
    shape = SPEC.shape(SMALL | sizes | {"experts": experts, "expert_ranks": ranks})
    made = problem.routing(shape, Inputs("cpu", seed, edge_cases=seed % 2 == 1))
    ids = made["topk_ids"].flatten()
    for row, tile in enumerate(problem.ROW_TILES):
        total = int(made["totals"][row, 0])
        assert total <= problem.sorted_length(len(ids), experts * ranks, tile)
        order, owners = made["order"][row, :total], made["owners"][row, : total // tile].repeat_interleave(tile)
        real = order < len(ids)
        assert order[real].sort().values.tolist() == list(range(len(ids)))
        assert torch.equal(ids[order[real]], owners[real])


@pytest.mark.parametrize("release", real_vllm.RELEASES)
def test_other_ranks_pairs_get_tiles_only_where_that_vllm_gives_them_some(release, monkeypatch):
    real_vllm.environment(release)
    monkeypatch.setitem(sys.modules, "regex", None)
    root, h100 = fetch_vllm.folders(release)[0] / "vllm", Platform(lambda: (parse_target("h100"), "NVIDIA H100"))
    op, shape = make_op(root, h100), SPEC.shape(SMALL | {"tokens": 37, "experts": 3, "top_k": 2, "expert_ranks": 2})
    assert Loader(root, h100).chosen(shape)["BLOCK_SIZE_M"]
    given, skips = op.inputs(shape, Inputs("cpu")), release != "0.26.0"
    own = given["topk_ids"] >= 0
    for order, total in zip(given["order"], given["totals"][:, 0], strict=True):
        reached = sorted(pair for pair in order[:total].tolist() if pair < own.numel())
        assert reached == [pair for pair, is_own in enumerate(own.flatten()) if is_own or not skips]
    assert given["up"][own].isnan().all()
    assert given["down"][~own].eq(0).all() == skips


@pytest.mark.parametrize("dtype", ["bf16", "fp8_block"])
def test_the_reference_is_each_pairs_product(tmp_path, dtype):
    op = make_op(write_vllm(tmp_path))
    shape = op.spec.shape(SMALL | {"tokens": 5, "experts": 3, "top_k": 2, "expert_ranks": 2, "dtype": dtype})
    given = op.inputs(shape, Inputs("cpu"))
    wanted = op.reference(**given)

    def dense(name):
        if (scale := given[f"{name}_scale"]) is None:
            return given[name].float()
        scale = scale.repeat_interleave(128, -1)
        return given[name].view(torch.float8_e4m3fn).float() * (
            scale.repeat_interleave(128, 1) if "w" in name else scale
        )

    x, w1, h, w2 = map(dense, ("x", "w1", "h", "w2"))
    assert given["topk_ids"].min() == -1 < given["topk_ids"].max()
    for token, slot in itertools.product(range(5), range(2)):
        expert, weight = given["topk_ids"][token, slot], given["topk_weights"][token, slot]
        products = {"up": w1[expert] @ x[token], "down": weight * w2[expert] @ h[2 * token + slot]}
        for name, product in products.items():
            torch.testing.assert_close(wanted[name][token, slot], product * (expert >= 0), atol=1e-4, rtol=1e-4)


@needs_vllm
@pytest.mark.interpreted
@pytest.mark.parametrize("dtype", ["bf16", "fp8_block"])
@pytest.mark.parametrize(("tokens", "experts", "ranks"), [(1, 16, 1), (19, 4, 1), (19, 3, 2)])
def test_vllms_kernel_matches_the_reference(device, dtype, tokens, experts, ranks):
    sizes = {"tokens": tokens, "experts": experts, "top_k": 3, "expert_ranks": ranks}
    shape = OP.spec.shape(SMALL | sizes | {"dtype": dtype})
    candidates = sample_candidates(OP, shape, target_for(device), 2)
    assert candidates
    for candidate in candidates:
        assert_matches_reference(OP, candidate, shape, device)


@needs_vllm
@pytest.mark.parametrize("family", [{}, {"experts": 512, "inter_dim": 256, "dtype": "fp8_block"}, {"experts": 9}])
def test_vllms_loader_reads_the_export_at_every_size(tmp_path, family):
    ranges = [
        (2, 2, 64),
        (3, 17, 16),
        (18, 100, "shipped"),
        (101, 300, "heuristic"),
        (500, 1000, 128),
        (1001, 1002, 32),
    ]
    written, notes = tuned_files(snapshot_of(promotion(ranges, spec=OP.spec, **family), spec=OP.spec), None)
    assert not notes
    for name, text in written.items():
        (tmp_path / name).write_text(text)
    h100 = Platform(lambda: (parse_target("h100"), "NVIDIA H100 80GB HBM3"))
    ours, theirs = Loader(installed(), h100, tmp_path), Loader(installed(), h100)
    for tokens in range(1, 8193):
        shape = OP.spec.shape(FAMILY | family | {"tokens": tokens})
        won = next((won for low, high, won in ranges if low <= tokens <= high), "shipped")
        own = {"shipped": theirs.chosen, "heuristic": theirs.heuristic}.get(won)
        wanted = own(shape) if own else OP.spec.variants["tuned"].complete({"BLOCK_SIZE_M": won}, h100.target).config
        assert ours.chosen(shape) == dict(wanted), tokens


@needs_vllm
@pytest.mark.compiles
@pytest.mark.parametrize("target", ["sm_90", "gfx942", "gfx950"])
def test_it_compiles_without_a_gpu(tmp_path, target):
    workloads = [{"op": NAME, "shape": FAMILY | {"dtype": dtype}, "tokens": [16]} for dtype in ("bf16", "fp8_block")]
    campaign = write_campaign(tmp_path, *workloads)
    rows = run_json("screen", campaign, "--target", target, "--limit", 1, "--module", MODULE)["candidates"]
    assert [row["status"] for row in rows] == ["ok", "ok"]


_BOTH_WAYS = """
import json
from kernelpick.core.hardware.target import parse_target
from kernelpick.engines.vllm.triton_moe import installation
from kernelpick.engines.vllm.triton_moe import launch
from kernelpick.engines.vllm.triton_moe import op
from kernelpick.engines.vllm.triton_moe import stand_ins
from kernelpick.kernels import Inputs
from kernelpick.tuner.child.compiler import Compiler

compiler = Compiler(print, [], parse_target("h100"), 2**18)
shape = op.OP.spec.shape({"tokens": 64, "model_dim": 2048, "inter_dim": 512, "experts": 128, "top_k": 8})
config = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 4}
for any_count in (True, False):
    run = launch.launcher(installation.installed(), stand_ins.Platform(launch.this_device), any_count)
    run(config, **op.OP.inputs(shape, Inputs("meta")))
print(json.dumps([kernel.asm["ptx"] for kernel in compiler._kernels]))
"""


@needs_vllm
@pytest.mark.compiles
def test_compiling_once_for_all_counts_gives_the_code_that_vllm_runs():
    done = subprocess.run([sys.executable, "-c", _BOTH_WAYS], stdout=subprocess.PIPE, check=True)
    code = [re.findall(r"^\t[a-z@].*;$", ptx, re.MULTILINE) for ptx in json.loads(done.stdout)]
    assert len(code[0]) > 100
    assert code[:2] == code[2:]
