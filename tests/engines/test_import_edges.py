"""Rows that AITER meets in a set order, names in which letter case counts, and exports that the engine must find."""

import json
import os

import pytest

from kernelpick.core import InputError
from kernelpick.engines import sglang
from kernelpick.engines.aiter import export as aiter
from kernelpick.engines.survey import survey
from kernelpick.engines.vllm import config_files as vllm
from tests.support.engine_files import (
    GEMM_FILE,
    GEMM_HEADER,
    MOE_FAMILY,
    MOE_HEADER,
    VLLM_FILE,
    ask,
    gemm_row,
    moe_row,
    snapshot_of,
    tiles,
    write,
)
from tests.support.in_process import run, run_json


def lent_kernel(*paths):
    """What an activation without rows gets, which export and import must not change."""
    exported = write(
        paths[0].parent / "out" / "tuned_fmoe.csv", *aiter.row_files(survey(paths, None).rows, None).values()
    )
    shape = MOE_FAMILY | {"act_type": "ActivationType.Swiglu"}
    (kernel,) = {
        ask(snapshot_of(*each), "aiter.fmoe", "mi300x", 4, **shape).config["kernelName1"]
        for each in (paths, paths[::-1], [exported], [*paths, exported])
    }
    return kernel


def test_the_tables_own_file_lends_its_activation_before_a_models(tmp_path):
    own = write(tmp_path / "tuned_fmoe.csv", MOE_HEADER, moe_row(4, "Gelu", "own", us=9))
    model = write(tmp_path / "kimi_tuned_fmoe.csv", MOE_HEADER, moe_row(4, "Silu", "model", us=1))
    assert lent_kernel(own, model) == "own"
    write(own, MOE_HEADER.replace(",us,", ",total_us,"), moe_row(4, "Gelu", "older", us=9))
    assert lent_kernel(own, model) == "model"


def test_a_faster_row_for_the_first_activation_takes_its_place(tmp_path):
    rows = moe_row(4, "Silu", "slow", us=5), moe_row(4, "Gelu", "other", us=1), moe_row(4, "Silu", "fast", us=4)
    assert lent_kernel(write(tmp_path / "tuned_fmoe.csv", MOE_HEADER, *rows)) == "fast"


@pytest.mark.parametrize("tag", ["", "mine"])
def test_a_cell_missing_from_the_middle_is_not_taken_for_the_last(tmp_path, tag):
    short, slid = moe_row(2).removesuffix(","), moe_row(4, tag=tag).replace(",second,", ",")
    (reading,) = survey([write(tmp_path / "tuned_fmoe.csv", MOE_HEADER, short, slid)], None).readings
    assert (len(reading.rows), reading.rejected) == (1, [("line 3", "it has 25 cells for 26 columns")])


def test_the_row_numbers_of_pandas_are_no_cells(tmp_path):
    clean = snapshot_of(write(tmp_path / GEMM_FILE, GEMM_HEADER, gemm_row(16), gemm_row(32)))
    path = write(tmp_path / GEMM_FILE, f",{GEMM_HEADER}", f"0,{gemm_row(16)}", f"7,{gemm_row(32)}", f"x,{gemm_row(64)}")
    assert snapshot_of(path).digest == clean.digest


def test_what_is_assumed_or_skipped_is_said(tmp_path):
    write(tmp_path / GEMM_FILE, GEMM_HEADER.replace("splitK,", ""), gemm_row(16).replace(",0,", ",", 1))
    write(tmp_path / "sglang" / VLLM_FILE, tiles(1))
    write(tmp_path / VLLM_FILE.replace(".json", "_down.json"), tiles(1))
    write(tmp_path / "empty.csv", "")
    (tmp_path / "more").symlink_to(tmp_path / "sglang")
    (tmp_path / "gone.csv").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "pipe.csv")
    said = run("import", tmp_path, "--db", tmp_path / ".db").stderr
    for part in (
        "no column splitK, which is taken to be 0",
        "taken as SGLang's",
        "128 by 128. If it is SGLang's",
        "empty.csv is empty",
        "more is a link to a folder",
        "gone.csv is a broken link",
        "pipe.csv is a broken link, or no ordinary file",
    ):
        assert part in said


def test_letter_case_in_vllms_files_changes_nothing(tmp_path):
    clean = snapshot_of(write(tmp_path / "a" / VLLM_FILE, tiles(1)))
    path = write(tmp_path / "b" / VLLM_FILE.lower(), {"1": {"block_size_m": 16, "NUM_WARPS": 4}})
    assert snapshot_of(path).digest == clean.digest
    with pytest.raises(InputError, match="has num_warps twice"):
        snapshot_of(write(path, {"1": {"num_warps": 8, "NUM_WARPS": 4}}))


def test_a_products_file_is_exported_under_a_name_that_the_engine_looks_for(tmp_path):
    name = "E=8,N=64,device_name=H100.json"
    snapshot = snapshot_of(write(tmp_path / name, tiles(1)), write(tmp_path / "triton_3_6_0" / name, tiles(1)))
    assert VLLM_FILE in vllm.snapshot_files(snapshot, None, every_name=False)
    assert f"configs/triton_3_6_0/{VLLM_FILE}" in sglang.snapshot_files(snapshot, None)


def test_a_file_that_names_the_device_beats_one_that_is_only_said_to_be_for_it(tmp_path):
    real = write(tmp_path / VLLM_FILE, tiles(1))
    other = write(tmp_path / "E=8,N=64,device_name=NVIDIA_H800.json", {"triton_version": "3.6.0"} | tiles(2, 1))
    report = run_json("import", real, other, "--target=h100")
    assert report["files"][1]["conflicts"][0].endswith("names the device itself")
    run("export", "--format=vllm", "-o", tmp_path / "out")
    assert json.loads((tmp_path / "out" / VLLM_FILE).read_text()) == tiles(1)


def test_aiters_triton_files_are_exported_where_it_looks_for_them(tmp_path):
    nested = "gfx950/triton/gemm/gemm_a16w16_atomic"
    for name in ("gfx950-GEMM-A16W16-gated", "gfx950-gemm-a16w16-atomic-n=8-k=4", f"{nested}/DEFAULT"):
        write(tmp_path / f"{name}.json", tiles("any"))
    assert aiter.row_files(survey([tmp_path], None).rows, None).keys() == {
        "triton/gemm/gfx950-GEMM-A16W16-gated.json",
        f"triton/{nested}/DEFAULT.json",
        f"triton/{nested}/GEMM-A16W16-ATOMIC-N=8-K=4.json",
    }


def test_export_follows_an_import_that_changes_no_answer_and_says_which_rows_are_old(tmp_path):
    def export():
        return run_json("export", "--format=aiter", "-o", tmp_path / "out")

    write(tmp_path / "old" / GEMM_FILE, GEMM_HEADER.removeprefix("gfx,"), gemm_row(16, device="256"))
    write(tmp_path / "old" / "gfx950-GEMM-A16W16.json", tiles("any"))
    write(tmp_path / "new" / GEMM_FILE, GEMM_HEADER, gemm_row(16))
    write(tmp_path / "new" / "gfx950/triton/gemm/gemm_a16w16/DEFAULT.json", tiles("any"))
    digest = run_json("import", tmp_path / "old")["snapshot"]
    assert f"{GEMM_FILE} has 1 row, of 1 in all, from an older" in export()["notes"][0]
    assert run_json("import", tmp_path / "new")["snapshot"] == digest
    after = export()
    assert after["files"][1] == "triton/gfx950/triton/gemm/gemm_a16w16/DEFAULT.json"
    assert after["notes"][0] == "removed triton/gemm/gfx950-GEMM-A16W16.json, which is no longer live"

    run("import", write(tmp_path / "tuned_fmoe.csv", MOE_HEADER, moe_row(4)), "--no-publish")
    assert "tuned_fmoe.csv" not in export()["files"]
