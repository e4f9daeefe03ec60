"""FlyDSL's kernels, AITER's and a user's, compiled for gfx950 with no ROCm and none of the tests' stand-ins."""

from tests.support import real_aiter
from tests.support.harness import ROOT, run_json, write_campaign


def test_screen_reports_what_flydsl_kernels_need(tmp_path, db):
    shuffled = {"N": 64, "K": 256, "q_dtype_w": "torch.float8_e4m3fn"}
    campaign = write_campaign(
        tmp_path,
        {"op": "residual_add", "shape": {"width": 192}, "tokens": [4]},
        {"op": "aiter.a8w8_bpreshuffle_gemm_kernels", "shape": shuffled, "tokens": [16]},
        timeout="5m",
        budget="10m",
    )
    packages = real_aiter.environment(tmp_path)["PYTHONPATH"]
    options = "--target", "mi355x", "--limit", 1, "--module", ROOT / "docs" / "flydsl_example.py", "--db", db
    found = run_json("screen", campaign, *options, PYTHONPATH=packages, PYTHONDONTWRITEBYTECODE="")
    ours, theirs = found["candidates"]
    assert (ours["status"], ours["config"], ours["lds_bytes"], ours["occupancy"]) == ("ok", {"lanes": 64}, 0, 8)
    assert (theirs["status"], theirs["variant"], theirs["spills"]) == ("ok", "flydsl", 0)
    assert 0 < ours["vgprs"] < theirs["vgprs"] <= 256 and theirs["lds_bytes"] > 0
