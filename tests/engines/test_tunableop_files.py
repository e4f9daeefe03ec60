import random

import pytest

from kernelpick.core import InputError
from kernelpick.engines.survey import survey
from tests.support.engine_files import ask, snapshot_of, write
from tests.support.harness import shared
from tests.support.in_process import run, run_json

NAME, GEMM = "tunableop_results0.csv", "GemmTunableOp_BFloat16_TN"
HEAD = ["Validator,PT_VERSION,2.11.0", "Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-", "Validator,HIP_VERSION,702"]
ROWS = [
    f"{GEMM},tn_96_8_64_ld_64_64_96,Gemm_Hipblaslt_12,0.0125",
    f"{GEMM},tn_96_8_64_ld_64_256_96,Gemm_Rocblas_-7,inf",
    "GemmStridedBatchedTunableOp_float_NT,nt_96_8_64_B_4_ld_96_8_96,Default",
    "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_BFloat16_TN,tn_96_8_64_ld_64_64_96_rw_1_bias_None,Default,2",
]


def lines(path):
    """With the times as numbers."""
    rows = (line.split(",") for line in path.read_text().splitlines())
    return sorted((*cells[:3], *(float(ms) for ms in cells[3:] if ms != "inf")) for cells in rows)


def test_a_row_answers_for_its_own_size_and_strides_alone(tmp_path):
    snapshot = snapshot_of(write(tmp_path / NAME, *HEAD, *ROWS))
    got = [
        ask(snapshot, "tunableop.gemm", target, tokens, operator=GEMM, n=96, k=64, x_padding=padding)
        for target, tokens, padding in (("mi300x", 8, 0), ("mi300x", 8, 192), ("mi300x", 7, 0), ("mi355x", 8, 0))
    ]
    assert [(choice.config.get("solution"), choice.latency_us) for choice in got] == [
        ("Gemm_Hipblaslt_12", 12.5),
        ("Gemm_Rocblas_-7", None),
        *[(None, None)] * 2,
    ]
    assert got[0].config["HIP_VERSION"] == "702"


def test_each_version_keeps_its_own_rows_through_a_bundle(tmp_path, db):
    old = write(
        tmp_path / "old" / NAME, HEAD[0].replace("11", "9"), *HEAD[1:], ROWS[0].replace("_12,0.0125", "_5,0.001")
    )
    slower = write(tmp_path / "slower" / NAME, *HEAD, ROWS[0].replace("_12,0.0125", "_13,0.02"))
    run("import", old, new := write(tmp_path / NAME, *HEAD, *ROWS), slower)
    run("export", "--format", "bundle", "-o", tmp_path / "all.json")
    run("import", tmp_path / "all.json", "--db", db)
    said = run_json("export", "--format", "tunableop", "-o", out := tmp_path / "out", "--db", db)
    assert [lines(out / f"tunableop_results{gpu}.csv") for gpu in (0, 7)] == [lines(new)] * 2
    assert lines(next(out.glob(f"gfx942-*/{NAME}"))) == lines(old)
    assert f"PYTORCH_TUNABLEOP_FILENAME={out}/tunableop_results%d.csv" in said["notes"][-1]
    run("import", slower, "--replace", "--db", db)
    run("export", "--format", "tunableop", "-o", out, "--db", db)
    assert "Gemm_Hipblaslt_13" in (out / NAME).read_text()


def test_results_as_people_save_them(tmp_path):
    draw, clean = random.Random(0), survey([write(tmp_path / NAME, *HEAD, *ROWS)], None).rows
    for _ in range(30):
        separator, quote = draw.choice([",", ", ", ";", "\t"]), draw.choice(["", '"'])
        rows = [f"{line},".split(",")[:4] for line in (*HEAD, *ROWS, *HEAD * draw.randrange(2))]
        saved = [separator.join(f"{quote}{cell}{quote}" for cell in row) for row in rows]
        saved = [line.replace("0.0125", "0,0125") if separator == ";" else line for line in saved]
        text = draw.choice(["\n", "\r\n", "\n\n"]).join(draw.choice([[], ["Tuned on Monday"]]) + saved)
        (tmp_path / NAME).write_bytes(text.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"])))
        assert survey([tmp_path / NAME], None).rows == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([HEAD[0], ROWS[0]], "Name it with --target"),
        ([*HEAD[1:], ROWS[0]], "needs the line that torch wrote"),
        ([*HEAD, ROWS[0], "Validator,HIP_VERSION,604"], "line 5: a second HIP_VERSION"),
        ([*HEAD, ROWS[0].replace("0.0125", "0,0125")], "line 4: expected one time"),
        ([*HEAD, ROWS[0].lower()], "letter case"),
        ([*HEAD, ROWS[0].replace("Gemm_Hip", "=Hip")], "expected a solution"),
        ([*HEAD, ROWS[0].replace("tn_", "nn_")], "expected a signature such as tn_"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        survey([write(tmp_path / NAME, *content)], None)


@pytest.mark.parametrize("sample", ["cuda-torch2.11", "gfx942-torch2.4", "gfx1151-torch2.11"])
def test_a_real_file_survives_an_export(tmp_path, sample):
    path = shared("tunableop", sample, NAME)
    assert run_json("import", path, "--target", "h100")["rejected"] == 0
    run("export", "--format", "tunableop", "-o", tmp_path)
    fastest = {row[:2]: row for row in sorted(lines(path), key=lambda row: (row[3:], row), reverse=True)}
    assert lines(tmp_path / NAME) == sorted(fastest.values())


def test_padded_strides_are_kept_or_named(tmp_path):
    leading = ("64_64_96", "80_256_96", "64_64_128")
    path = write(tmp_path / "untuned.csv", *(f"{GEMM},tn_96_8_64_ld_{each}" for each in leading))
    planned = run_json("plan", path, "--engine", "tunableop")
    padded = {"n": 96, "k": 64, "weight_padding": 16, "x_padding": 192}
    assert [each["shape"] for each in planned["workloads"]] == [{"n": 96, "k": 64}, padded]
    assert "its output has padded rows" in planned["lists"][0]["left_out"][0]["reason"]
    for engine, op in (((), "gemm"), (("--engine", "aiter"), "aiter.bf16_gemm_kernels")):
        planned = run_json("plan", path, *engine)
        assert [each["op"] for each in planned["workloads"]] == [op]
        assert "padded leading dimensions are tuned as contiguous" in planned["assumed"][0]
