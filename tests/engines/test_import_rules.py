"""Imported ops answer as their engines would."""

import csv
import random

import pytest

from kernelpick.core import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.engines.aiter import export as aiter
from kernelpick.engines.survey import survey
from kernelpick.engines.vllm import config_files as vllm
from tests.support import engine_rules as rules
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
    tiles,
    write,
)

ROUND = [2**power for power in range(18)] + [48, 288, 1088, 4224, 8320, 20480]


def probes(sizes, rng):
    """Around every place where a rule may step, and some others."""
    marks = {
        *sizes,
        *ROUND,
        *(size // 2 for size in sizes),
        *(size - step for size in sizes for step in (16, 32, 64, 128)),
    }
    return sorted(
        m for m in {*(mark + d for mark in marks for d in (0, 1)), *rng.sample(range(9000), 20), 2**30} if m > 0
    )


@pytest.mark.parametrize("seed", range(6))
def test_gemm_tables(tmp_path, seed):
    rng = random.Random(seed)
    n = rng.choice([4096, 4097])
    rows = {m: rng.randrange(1, 5) for m in [*rng.sample(ROUND, 12), *rng.sample(range(1, 300), 6)]}
    lines = [gemm_row(m, kernel, us=m + 0.5, n=n) for m, kernel in rows.items()]
    plain = write(tmp_path / GEMM_FILE, GEMM_HEADER, *lines)
    batched = write(tmp_path / "a8w8_tuned_batched_gemm.csv", f"B,{GEMM_HEADER}", *(f"2,{line}" for line in lines))
    a8w8 = write(tmp_path / "a8w8_tuned_gemm.csv", GEMM_HEADER, *lines)
    snapshot = snapshot_of(plain, batched, a8w8)
    for m in probes(rows, rng):
        choice, expected = ask(snapshot, GEMM, "gfx950", m, N=n, K=64), rules.aiter_gemm(rows, m, n)
        assert choice.config.get("kernelId") == expected, m
        assert (choice.match == "default", choice.match == "exact") == (expected is None, m in rows)
        assert choice.latency_us == (m + 0.5 if m in rows else None)
        choice = ask(snapshot, "aiter.a8w8_batched_gemm", "gfx950", m, B=2, N=n, K=64)
        assert choice.config.get("kernelId") == rules.aiter_batched_gemm(rows, m), m
        assert ask(snapshot, "aiter.a8w8_gemm", "gfx950", m, N=n, K=64).config == choice.config, m


@pytest.mark.parametrize("seed", range(4))
def test_moe_tables_lend_their_first_activation_also_after_export(tmp_path, seed):
    rng = random.Random(seed)
    keys = rng.sample([(m, kind) for m in [*ROUND[:4], 24, *ROUND[14:18]] for kind in ("Silu", "Gelu", "Novel")], 13)
    lines = [
        moe_row(m, kind, f"{kind}{m}", rng.randint(1, 9), rng.choice(["", "", "flydsl_fallback"])) for m, kind in keys
    ]
    path = write(tmp_path / "tuned_fmoe.csv", MOE_HEADER, *lines, moe_row(64, "Novel"))
    rows = list(csv.DictReader(path.read_text().splitlines()))
    text = aiter.row_files(survey([path], None).rows, None)["tuned_fmoe.csv"]
    snapshot = snapshot_of(path)
    assert snapshot_of(write(tmp_path / "out" / "tuned_fmoe.csv", text)).digest == snapshot.digest
    for activation in (f"ActivationType.{kind}" for kind in ("Silu", "Gelu", "Novel", "Swiglu")):
        for m in probes([], rng):
            row = rules.aiter_moe(rows, m, activation) or {}
            choice = ask(snapshot, "aiter.fmoe", "mi300x", m, act_type=activation, use_g1u1=1, **MOE_FAMILY)
            assert choice.config.get("kernelName1") == row.get("kernelName1"), (m, activation)
            timed = (row.get("token"), row.get("act_type")) == (str(m), activation)
            assert choice.latency_us == (float(row["us"]) if timed else None)


@pytest.mark.parametrize("seed", range(8))
def test_nearest_keys_and_their_ties_also_after_export(tmp_path, seed):
    rng = random.Random(seed)
    table = {str(key): {"BLOCK_SIZE_M": rng.choice([16, 32, 64])} for key in rng.sample(range(60), rng.randint(1, 12))}
    name = f"E=8,N=64,device_name={H100}.json"
    snapshot = snapshot_of(write(tmp_path / name, table))
    again = snapshot_of(write(tmp_path / "out" / name, vllm.snapshot_files(snapshot, None)[name]))
    for m in [*range(1, 70), 2**30]:
        for each in (snapshot, again):
            choice = ask(each, "vllm.fused_moe", "h100", m, E=8, N=64)
            assert (choice.config, choice.latency_us) == (rules.nearest(table, m), None)
            assert (choice.match == "exact") == (str(m) in table)


@pytest.mark.parametrize("seed", range(6))
def test_triton_buckets(tmp_path, seed):
    rng = random.Random(seed)
    kernel = ["GEMM-A16W16", "GEMM-AFP4WFP4_PRESHUFFLED"][seed % 2]
    names = [f"M_{side}EQ_{x}" for side in "LG" for x in (1, 2, 8, 31, 64, 320, 2048, 8192)]
    table = tiles("M_LEQ_16", *rng.sample([*names, "any", "any"], 6))
    snapshot = snapshot_of(write(tmp_path / f"gfx942-{kernel}-N=8-K=4.json", table))
    for m in probes([31, 30, 63, 2047, 8191], rng):
        choice = ask(snapshot, "aiter.triton_gemm", "mi308x", m, kernel=kernel, N=8, K=4)
        assert choice.config == (rules.aiter_triton_gemm(table, m, seed % 2) or {}), m


def test_a_triton_file_for_a_shape_replaces_the_default_file_whole(tmp_path):
    folder = tmp_path / "gfx950" / "gluon" / "gemm" / "gemm_a16w16"
    write(folder / "DEFAULT.json", {"any": {"BLOCK_SIZE_M": 1, "cache_modifier": None}})
    write(folder / "GEMM-A16W16-N=8-K=4.json", {"M_LEQ_8": {"BLOCK_SIZE_M": 2}})
    write(tmp_path / "gemm" / "gluon" / "gfx950-GEMM-A16W16.json", {"any": {"BLOCK_SIZE_M": 3}})
    snapshot = snapshot_of(tmp_path)

    def config(tokens, n, gluon=True):
        return ask(snapshot, "aiter.triton_gemm", "mi355x", tokens, kernel="GEMM-A16W16", gluon=gluon, N=n, K=4).config

    assert [config(8, 8), config(9, 8), config(8, 8, gluon=False)] == [{"BLOCK_SIZE_M": 2}, {}, {}]
    assert config(9, 16) == {"BLOCK_SIZE_M": 1, "cache_modifier": None}


def test_aiter_goes_by_architecture_and_units_and_vllm_by_product(tmp_path):
    devices = {"gfx942,304": 1, "gfx942,80": 2, "gfx950,256": 3}
    write(tmp_path / GEMM_FILE, GEMM_HEADER, *(gemm_row(16, kernel, device=d) for d, kernel in devices.items()))
    write(tmp_path / "E=8,N=64,device_name=AMD_Instinct_MI325_OAM.json", tiles(4))
    snapshot = snapshot_of(tmp_path)
    served = {1: "mi300x mi325x gfx942 gfx942:304", 2: "mi308x", 3: "gfx950 mi350x mi355x"}
    for kernel, targets in served.items():
        for target in targets.split():
            choice = ask(snapshot, GEMM, target, 16, N=512, K=64)
            assert (choice.config["kernelId"], choice.match, choice.evidence) == (kernel, "exact", "imported")
            assert choice.latency_us == 2.5
    for target in ("mi300a", "mi300x:38", "gfx950:128", "h100", "cpu"):
        choice = ask(snapshot, GEMM, target, 16, N=512, K=64)
        assert (choice.config, choice.match, choice.evidence, choice.target) == ({}, "default", "none", target)
    matches = {"mi325x": "exact", "gfx942": "exact", "mi325x:38": "near", "mi300x": "default", "mi308x": "default"}
    assert {target: ask(snapshot, "vllm.fused_moe", target, 4, E=8, N=64).match for target in matches} == matches

    notes = []
    lookup(snapshot, snapshot.ops[GEMM], parse_target("mi300a"), {"tokens": 16, "N": 512, "K": 64}, notes=notes)
    assert "the entries for gfx942:304 are for another device: 304 compute units, not 228" in notes
    with pytest.raises(InputError, match="dtype must be one of bf16, "):
        ask(snapshot, "vllm.fused_moe", "mi325x", 4, E=8, N=64, dtype="fp8")


def test_sglang_tries_the_running_triton_and_then_the_newest(tmp_path):
    for block, folder in enumerate(["triton_3_2_0", "triton_3_10_0", "triton_3_4_0"]):
        write(tmp_path / folder / f"E=8,N=64,device_name={H100}.json", {"1": {"BLOCK_SIZE_M": block}})
    write(tmp_path / f"N=8,K=4,device_name={H100},dtype=fp8_w8a8_channelwise.json", {"1": None} | tiles(8))
    snapshot = Snapshot.from_json(snapshot_of(tmp_path).to_json(), "it")
    for version, expected in {"3.2.0": (0, False), "3.4.0": (2, False), "3.5.0": (1, True), "": (1, False)}.items():
        for down in (False, True):
            choice = ask(snapshot, "sglang.fused_moe", "h100", 1, version and {"triton": version}, E=8, N=64, down=down)
            assert (choice.config["BLOCK_SIZE_M"], choice.stale) == expected
    spec, shape = snapshot.ops["sglang.fused_moe"], {"tokens": 1, "E": 8, "N": 64}
    assert lookup(snapshot, spec, parse_target("h100"), shape, {"triton": "3.5.0"}, strict=True).match == "default"
    dense = [ask(snapshot, "sglang.gemm", "h100", m, N=8, K=4, dtype="fp8_w8a8_channelwise") for m in (4, 5, 8, 9)]
    assert [choice.match for choice in dense] == ["default", "range", "exact", "near"]
