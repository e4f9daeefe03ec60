# ruff: noqa: F811 - the fixtures are imported.
"""Which of two rows stands, and what must never be served."""

import csv
import itertools

import pytest

from kernelpick.core import InputError
from kernelpick.engines.aiter import export as aiter
from kernelpick.engines.survey import survey
from kernelpick.store import Store
from tests.support.engine_files import (
    GEMM,
    GEMM_FILE,
    GEMM_HEADER,
    H100,
    MOE_FAMILY,
    MOE_HEADER,
    ask,
    gemm_row,
    moe_row,
    snapshot_of,
    write,
)
from tests.support.in_process import run, run_json
from tests.support.postgres import any_db  # noqa: F401

FLAGS_HEADER = MOE_HEADER.replace("run_1stage", "run_1stage,xbf16,flat")


def erring(m, kernel, us, error):
    return gemm_row(m, kernel, us).removesuffix("0.0") + error


def table(folder, *rows):
    return write(folder / GEMM_FILE, GEMM_HEADER, *rows)


def kernels(db, *sizes, channel=None):
    with Store(db, channel=channel) as store:
        snapshot = store.live_snapshot()
    return [ask(snapshot, GEMM, "gfx950", m, N=512, K=64).config.get("kernelId") for m in sizes]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *(((9, "0.0"), (1, error)) for error in ("0.051", "97%", "inf", "-1", "1e0")),
        *(((1, error), (9, "0.0")) for error in ("0.05", "5%", "", "nan")),
        ((0, "0.0"), (1, "0.5")),
        ((9, "0.06"), (1, "0.9")),
    ],
)
def test_a_row_that_failed_its_check_stands_only_against_a_worse_one(tmp_path, first, second):
    paths = table(tmp_path / "a", erring(16, 1, *first)), table(tmp_path / "b", erring(16, 2, *second))
    for order in itertools.permutations(paths):
        assert ask(snapshot_of(*order), GEMM, "gfx950", 16, N=512, K=64).config["kernelId"] == 1
        assert "tile_2" not in aiter.row_files(survey(order, None).rows, None)[GEMM_FILE]


def test_a_moe_is_held_to_its_own_limit_and_a_lone_failure_is_kept(tmp_path):
    rows = [moe_row(tokens, kernel="slow", us=9) for tokens in (1, 2, 4)]
    rows += [moe_row(1, kernel="fast").replace("1.5%", "9.9%"), moe_row(2, kernel="fast").replace("1.5%", "10.1%")]
    rows += [moe_row(tokens, kernel="fast").replace("0.0%", "0.25") for tokens in (4, 8)]
    path = write(tmp_path / "tuned_fmoe.csv", MOE_HEADER, *rows)
    served = [ask(snapshot_of(path), "aiter.fmoe", "mi300x", m, **MOE_FAMILY).config for m in (1, 2, 4, 8)]
    assert [config["kernelName1"] for config in served] == ["fast", "slow", "slow", "fast"]
    assert "error over AITER's limit" in survey([path], None).readings[0].notes[-1]


def test_a_retune_replaces_faster_rows_through_channels_rollbacks_and_bundles(any_db, tmp_path):
    def load(path, *options):
        return run_json("import", path, "--db", any_db, *options)

    old = table(tmp_path / "old", *(gemm_row(m, 1, us=1) for m in (16, 32, 48)))
    new = table(tmp_path / "new", gemm_row(16, 2, us=5), erring(32, 2, 5, "0.9"))
    first = load(old)["snapshot"]
    said = load(new, "--replace", "--label", "v2 é", "--channel", "canary")["files"][0]["conflicts"]
    assert [line.rpartition("stands ")[2] for line in said] == [
        "came later, with --replace",
        "records no error over the limit",
    ]
    assert (kernels(any_db, 16), kernels(any_db, 16, 32, 48, channel="canary")) == ([1], [2, 1, 1])
    run("snapshot", "promote", "canary", "--db", any_db)
    assert load(new, "--replace", "--label", "v2 é")["duplicate"] == 2

    faster = table(tmp_path / "faster", gemm_row(16, 3, us=4))
    assert "(v2 é): the one that stands came later" in load(faster)["files"][0]["conflicts"][0]
    assert kernels(any_db, 16) == [2]
    load(faster, "--label", "v2 é")
    assert kernels(any_db, 16) == [3]

    run("export", "--format", "bundle", "-o", tmp_path / "all.json", "--db", any_db)
    assert run_json("import", tmp_path / "all.json", old, "--db", tmp_path / "other.db")["rejected"] == 0
    assert kernels(tmp_path / "other.db", 16, 32, 48) == [3, 1, 1]
    notes = run_json("export", "--format", "aiter", "-o", tmp_path / "out", "--db", tmp_path / "other.db")["notes"]
    assert f"{GEMM_FILE} has 1 of its 3 imported rows from v2 é" in notes

    load(old, "--replace")
    assert kernels(any_db, 16) == [1]
    run("snapshot", "rollback", "--db", any_db)
    assert kernels(any_db, 16) == [3]
    run("snapshot", "rollback", first, "--db", any_db)
    assert kernels(any_db, 16) == [1]
    assert "for engines' files" in run("import", tmp_path / "all.json", "--replace", status=2).stderr
    assert "--label must be printable" in run("import", old, "--label", "a\nb", status=2).stderr


def test_a_replacing_activation_is_exported_first(tmp_path):
    run("import", write(tmp_path / "a" / "tuned_fmoe.csv", MOE_HEADER, moe_row(4, "Silu"), moe_row(4, "Gelu")))
    run("import", write(tmp_path / "my_tuned_fmoe.csv", MOE_HEADER, moe_row(4, "Gelu", us=9)), "--replace")
    run("export", "--format", "aiter", "-o", tmp_path / "out")
    rows = csv.DictReader((tmp_path / "out" / "tuned_fmoe.csv").read_text().splitlines())
    assert [(row["act_type"][-4:], row["us"]) for row in rows] == [("Gelu", "9.0"), ("Silu", "3.0")]


@pytest.mark.parametrize(
    ("name", "is_checked"),
    [
        (f"N=8,K=4,device_name={H100},dtype=fp8_w8a8,block_shape=[128,64].json", True),
        (f"N=8,K=4,device_name={H100},dtype=int8_w8a8,block_shape=[128, 64].json", True),
        (f"E=8,N=4,device_name={H100},dtype=fp8_w8a8,block_shape=[128, 64].json", True),
        (f"E=8,N=4,device_name={H100},dtype=fp8_w8a8,block_shape=[128,64].json", False),
        (f"E=8,N=4,device_name={H100},dtype=int4_w4a16,block_shape=[0, 64].json", False),
    ],
)
def test_a_k_tile_must_divide_the_scale_block(tmp_path, name, is_checked):
    for tile in (32, 64, 48, 128):
        path = write(tmp_path / name, {"1": {"BLOCK_SIZE_K": 16}, "8": {"BLOCK_SIZE_K": tile}})
        if is_checked and 64 % tile:
            with pytest.raises(InputError, match=f"key 8: BLOCK_SIZE_K is {tile}, which does not divide"):
                survey([path], None)
        else:
            assert len(survey([path], None).rows[0].entries) == 2


def test_an_unknown_column_is_read_as_the_known_ones_are(tmp_path):
    cells = {"1.0": 1, "0.0": 0, '"2,00"': 2, "-1": -1, "FALSE": False, "NaN": None, "": None, "1.5": "1.5", "nt": "nt"}
    lines = [f"{gemm_row(m)},{cell}" for m, cell in enumerate(cells, 1)]
    rows = survey([write(tmp_path / GEMM_FILE, f"{GEMM_HEADER},nt", *lines)], None).rows
    assert [repr(row.entries[0][1].get("nt")) for row in rows] == list(map(repr, cells.values()))


def test_an_import_without_one_good_row_fails(tmp_path, db):
    bad, empty = table(tmp_path / "bad", gemm_row("x")), table(tmp_path / "empty")
    said = run("import", tmp_path / "bad", empty, "--db", db, status=2).stderr
    assert f"{bad}, line 2: M must be a whole number" in said
    assert f"{empty} has no rows" in said
    assert Store.if_present(db) is None


def test_a_moe_row_is_kept_without_one_flag_but_not_without_any_cell_before(tmp_path):
    whole = moe_row(4).replace(",3.0,0,1.0,2.0,", ",3.0,0,0,0,49.07,12.5,").split(",")
    clean = survey([write(tmp_path / "tuned_fmoe.csv", FLAGS_HEADER, ",".join(whole))], None).rows
    for place, column in enumerate(FLAGS_HEADER.split(",")[:-3]):
        short = ",".join(whole[:place] + whole[place + 1 :])
        found = survey([write(tmp_path / "tuned_fmoe.csv", FLAGS_HEADER, short, ",".join(["80", *whole[1:]]))], None)
        assert (clean[0] in found.rows, len(found.readings[0].rejected)) == (
            (True, 0) if column in ("run_1stage", "xbf16", "flat") else (False, 1)
        ), column


def test_sglangs_variable_is_advised_only_for_a_folder_that_it_can_read(tmp_path):
    names = f"N=8,K=4,device_name={H100},dtype=fp8_w8a8,block_shape=[128, 128].json", f"E=8,N=4,device_name={H100}.json"
    for name, is_advised in zip(names, (False, True), strict=True):
        run("import", write(tmp_path / "sglang" / name, {"1": {"BLOCK_SIZE_K": 64}}))
        notes = run_json("export", "--format", "sglang", "-o", tmp_path / "out")["notes"]
        assert ("SGLANG_MOE_CONFIG_DIR" in notes[-1], "below gemm/" in notes[0]) == (is_advised, True)
