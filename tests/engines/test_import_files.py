"""Files as people save them give the same rows as clean ones, or a reason."""

import random

import pytest

from kernelpick.core import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.engines import survey as surveying
from kernelpick.engines.formats.vllm_names import device_names, moe_file_name
from kernelpick.engines.survey import survey
from tests.support.engine_files import (
    GEMM,
    GEMM_FILE,
    GEMM_HEADER,
    H100,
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

CLEAN = "\n".join([GEMM_HEADER, gemm_row(16, us=2.125), gemm_row(1024, 2, us=31.25), ""])
SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "capitals": CLEAN.upper().replace("TILE", "tile"),
    "words": CLEAN.replace("kernelName", "Kernel Name").replace("cu_num", "CU num"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": f'sep=,\n"Tuned in µs, on M, N\n\n{CLEAN}',
    "padded": CLEAN.replace(",", " , "),
    "quoted": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "empty columns": "\n".join(f",{line},," for line in CLEAN.splitlines()),
    "joined": CLEAN + CLEAN,
    "pandas": CLEAN.replace(",16,", ",16.0,"),
    "reordered": "\n".join(",".join(reversed(line.split(","))) for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "windows-1252"])
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, encoding):
    path = write(tmp_path / GEMM_FILE, CLEAN)
    clean = snapshot_of(path)
    assert ask(clean, GEMM, "gfx950", 16, N=512, K=64).latency_us == 2.125
    for name, text in SAVED.items():
        path.write_bytes(text.removeprefix("\ufeff" * (encoding != "utf-8")).encode(encoding))
        assert (snapshot_of(path).digest, survey([path], None).readings[0].rejected) == (clean.digest, []), name


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (gemm_row('"1,024"'), "M must be a whole number in plain digits, as in 1024, got '1,024'"),
        (gemm_row("1.000"), "got '1.000'"),
        (gemm_row(0), "from 1 to"),
        (gemm_row(8, us='"1,234"'), "may be decimals or thousands"),
        (gemm_row(8, us="3 ms"), "plain number of microseconds"),
        (gemm_row(8).replace(",0,", ",", 1), "12 cells for 13 columns"),
        (gemm_row(8) + ",9", "under no heading"),
        (gemm_row(8).replace("tile_", "=SUM"), "does not begin with ="),
        (gemm_row(8, device=",96"), "--target"),
        (gemm_row(8, device="sm_90,132"), "for AMD GPUs"),
    ],
)
def test_a_bad_row_is_rejected_alone(tmp_path, line, reason):
    (reading,) = survey([write(tmp_path / GEMM_FILE, GEMM_HEADER, line, gemm_row(16))], None).readings
    assert (len(reading.rows), reading.rejected[0][0]) == (1, "line 2")
    assert reason in reading.rejected[0][1]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("results.csv", CLEAN, "Put one in its name"),
        (GEMM_FILE, CLEAN.replace("kernelName", "name"), "lacks the column kernelName"),
        (GEMM_FILE, CLEAN.replace("bw", "m"), "'m' comes twice"),
        (GEMM_FILE, CLEAN.replace("bw", "q_dtype_w"), "has the key column q_dtype_w"),
        (GEMM_FILE, CLEAN + CLEAN.replace("gfx,", ""), "line 4: a second header"),
        (GEMM_FILE, CLEAN.replace("tile_1", '"tile_1'), "line 2: a quotation mark is not closed"),
        (GEMM_FILE, "M,N,K\n1,2,3", "kernelpick plan FILE"),
        ("a8w8_untuned_gemm.csv", "M,N,K\n1,2,3", "kernelpick plan FILE"),
        ("tunableop_untuned0.csv", "GemmTunableOp_Half_TN,tn_8_8_8", "kernelpick plan FILE"),
        (VLLM_FILE, '{"1": {"num_warps": 4}, "1": {"num_warps": 8}}', "the key '1' twice"),
        (VLLM_FILE, '{"1": {"num_warps": "4"}}', "remove its quotation marks"),
        (VLLM_FILE, '{"1": null}', "must be an object"),
        (VLLM_FILE, '{"note": {"num_warps": 4}}', "no count of tokens"),
        (VLLM_FILE, '{"1": {"num_warps": 4},\n}', "bad JSON"),
        pytest.param(VLLM_FILE, '{"1":' * 100_000, "nested too deep", id="deep"),
        (VLLM_FILE.replace(".json", ",dtype=bf16.json"), tiles(1), "Remove dtype=bf16"),
        (VLLM_FILE.replace(".json", " (1).json"), tiles(1), "is not named as"),
        ("E=8,N=64,device_name=.json", tiles(1), "--target mi300x"),
        ("GEMM-A16W16.json", tiles("any"), "does not name its architecture"),
        ("config.json", {"hidden_size": 8}, "no format that import reads"),
    ],
)
def test_a_file_is_refused_with_its_cause_and_declined_in_a_folder(tmp_path, name, content, reason):
    with pytest.raises(InputError, match=reason):
        survey([write(tmp_path / name, content)], None)
    write(tmp_path / "good" / GEMM_FILE, CLEAN)
    found = survey([tmp_path], None)
    assert (len(found.rows), found.declined[0][0].name) == (2, name)
    assert reason in found.declined[0][1]


def test_limits(tmp_path, monkeypatch):
    path = write(tmp_path / GEMM_FILE, CLEAN)
    for limit, message in {"MAX_BYTES": "MiB limit", "MAX_ROWS": "fewer at a time", "MAX_FILES": "smaller"}.items():
        with monkeypatch.context() as patch, pytest.raises(InputError, match=message):
            patch.setattr(surveying, limit, 1)
            survey([path, path], None)


def test_a_missing_device_is_asked_for_or_its_inference_reported(tmp_path):
    old = write(tmp_path / GEMM_FILE, "M,N,K,kernelId,splitK,us,kernelName", "16,512,64,3,0,1.5,tile")
    with pytest.raises(InputError, match=r"names no device.*--target"):
        survey([old], None)
    assert ask(snapshot_of(old, target="mi308x"), GEMM, "gfx942:80", 16, N=512, K=64).config["libtype"] == "ck"
    moe = write(tmp_path / "tuned_fmoe.csv", MOE_HEADER, moe_row(4).removesuffix(","))
    (reading,) = survey([moe], parse_target("gfx950")).readings
    assert reading.notes == ["rows with cu_num 304 and no gfx are taken to be for gfx942, as AITER does"]
    assert ask(snapshot_of(moe), "aiter.fmoe", "mi325x", 4, **MOE_FAMILY).latency_us == 3.0

    write(tmp_path / "sglang" / "E=8,N=64,device_name=AMD_Radeon_Graphics.json", tiles(1))
    strange = write(tmp_path / "sglang" / "E=8,N=64,device_name=AMD_Radeon_Pro.json", tiles(1))
    found = survey([tmp_path / "sglang"], parse_target("mi355x"))
    assert ([(row.op, row.target.name) for row in found.rows], found.declined[0][0]) == (
        [("sglang.fused_moe", "mi355x")],
        strange,
    )
    assert survey([strange], parse_target("gfx1201")).rows[0].target.name == "gfx1201"


def test_damaged_files_are_read_or_refused_and_never_crash(tmp_path):
    rng = random.Random(0)
    paths = [
        write(tmp_path / GEMM_FILE, CLEAN),
        write(tmp_path / "tuned_fmoe.csv", MOE_HEADER, moe_row(4), moe_row(4, "Gelu")),
        write(tmp_path / VLLM_FILE, tiles(1, 8) | {"triton_version": "3.6.0"}),
        write(tmp_path / "gfx950-GEMM-A16W16.json", tiles("M_LEQ_8", "any")),
    ]
    outcomes = set()
    for path, clean in [(path, path.read_text()) for path in paths] * 100:
        start = rng.randrange(len(clean))
        patch = rng.choice(["", ",", '"', "\n", "-", "9" * 30, "1e999", "é", "²", ";", "[", ".", "null", "0"])
        path.write_text(clean[:start] + patch + clean[start + rng.randrange(4) :], encoding="utf-8")
        try:
            outcomes.add(len(snapshot_of(path).digest))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {64, "refused"}


def test_vllms_names():
    name = moe_file_name(256, 128, device_names(parse_target("mi355x"))[1], "fp8_w8a8", (128, 128))
    assert name == "E=256,N=128,device_name=AMD_Instinct_MI355_OAM,dtype=fp8_w8a8,block_shape=[128,128].json"
    assert (device_names(parse_target("sm_90")), device_names(parse_target("cpu"))) == ([H100, "NVIDIA_H200"], [])
