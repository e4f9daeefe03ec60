"""The engines' real files: each is read or declined, answers as its engine would, and survives export."""

import csv
import json
from collections import defaultdict

import pytest

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.imported.compose import compose
from kernelpick.engines import sglang
from kernelpick.engines.aiter import export as aiter
from kernelpick.engines.survey import survey
from kernelpick.engines.vllm import config_files as vllm
from tests.support import engine_rules as rules
from tests.support.engine_files import H100, ask, snapshot_of, write
from tests.support.harness import shared

EVERY_COUNT = range(1, 8193)
AITER = "aiter/2026-08-22"
REASONS = (
    "kernelpick plan",
    "GDN prefill",
    "assembly GEMM",
    "none of the keys",
    "Mamba",
    "Intel",
    "never read",
    "itself",
)


def test_every_file_is_read_or_declined_and_export_changes_no_answer(tmp_path):
    folders = [shared(name) for name in ("aiter", "vllm", "sglang")]
    found = survey(folders, parse_target("mi300x"))
    files = sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())
    assert sorted([*(reading.path for reading in found.readings), *(path for path, _ in found.declined)]) == files
    assert all(any(mark in reason for mark in REASONS) for _, reason in found.declined)
    for reading in found.readings:
        text = reading.path.read_text()
        rows = (
            len(json.loads(text).keys() - {"triton_version"}) if text[0] == "{" else len(text.strip().splitlines()) - 1
        )
        assert sum(len(row.entries) for row in reading.rows) + len(reading.rejected) == rows
        assert all("never picked" in reason for _, reason in reading.rejected)

    snapshot = Snapshot(*compose(found.rows))
    exported = {
        "aiter": aiter.row_files(found.rows, None),
        "vllm": vllm.snapshot_files(snapshot, None, every_name=False),
        "sglang": sglang.snapshot_files(snapshot, None),
    }
    for engine, texts in exported.items():
        for name, text in texts.items():
            write(tmp_path / engine / name, text)

    def answers(each):
        return {p.subject: [(w.low, w.high, w.candidate, w.latency_us) for w in p.winners] for p in each.promotions}

    assert answers(snapshot_of(tmp_path)) == answers(snapshot)


def largest_family(path, tokens, *key):
    families = defaultdict(list)
    for row in csv.DictReader(path.read_text().splitlines()):
        families[tuple(row[name] for name in key)].append(row)
    values, rows = max(families.items(), key=lambda item: len(item[1]))
    family = {
        name: int(v) if v.isdigit() else {"True": True, "False": False}.get(v, v)
        for name, v in zip(key, values, strict=True)
    }
    return family, rows, {int(row[tokens]): row for row in rows}


@pytest.mark.parametrize(
    ("file", "op", "key"),
    [
        ("model_configs/gptoss_bf16_tuned_gemm.csv", "aiter.bf16_gemm", ("bias", "outdtype")),
        ("model_configs/a8w8_blockscale_tuned_gemm_glm5_1.csv", "aiter.a8w8_blockscale_gemm", ()),
        ("a8w8_tuned_gemm.csv", "aiter.a8w8_gemm", ("q_dtype_w",)),
    ],
)
def test_gemm_tables(file, op, key):
    path = shared(AITER, "configs", file)
    family, _, rows = largest_family(path, "M", "gfx", "cu_num", "N", "K", *key)
    snapshot, target = snapshot_of(path), f"{family.pop('gfx')}:{family.pop('cu_num')}"
    for m in EVERY_COUNT:
        choice = ask(snapshot, op, target, m, **family)
        row = rules.aiter_batched_gemm(rows, m) if op == "aiter.a8w8_gemm" else rules.aiter_gemm(rows, m, family["N"])
        assert {name: str(value) for name, value in choice.config.items()}.items() <= (row or {}).items()
        assert choice.config.get("kernelName") == (row and row["kernelName"])
        assert choice.latency_us == (float(row["us"]) or None if m in rows else None)


def test_the_moe_table():
    path = shared(AITER, "configs", "tuned_fmoe.csv")
    key = "cu_num model_dim inter_dim expert topk dtype q_dtype_a q_dtype_w q_type use_g1u1 doweight_stage1"
    family, rows, _ = largest_family(path, "token", *key.split())
    snapshot, target = snapshot_of(path), {80: "mi308x", 256: "mi355x", 304: "mi300x"}[family.pop("cu_num")]
    for m in EVERY_COUNT:
        activation = f"ActivationType.{('Silu', 'Gelu', 'Swiglu')[m % 3]}"
        choice, row = (
            ask(snapshot, "aiter.fmoe", target, m, act_type=activation, **family),
            rules.aiter_moe(rows, m, activation),
        )
        assert [choice.config.get(f"kernelName{n}") for n in "12"] == [row and row[f"kernelName{n}"] for n in "12"]


def test_the_gdn_table():
    path = shared(AITER, "ops", "flydsl", "gdr_decode_tuned.csv")
    family, _, rows = largest_family(
        path, "b", "arch", "state_dtype", "num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim"
    )
    snapshot, target = snapshot_of(path), family.pop("arch")
    for m in EVERY_COUNT:
        choice, row = ask(snapshot, "aiter.gdn_decode", target, m, **family), rows.get(m, {})
        assert choice.config == {name: int(value) for name, value in row.items() if name.isupper()}
        assert choice.latency_us == (float(row["duration"]) if row else None)


@pytest.mark.parametrize(
    ("file", "op", "target", "family", "rule"),
    [
        (
            f"vllm/0.35.0/fused_moe/E=16,N=800,device_name={H100},dtype=fp8_w8a8.json",
            "vllm.fused_moe",
            "h100",
            {"E": 16, "N": 800, "dtype": "fp8_w8a8"},
            rules.nearest,
        ),
        (
            "sglang/1.0.1/gemm/N=24896,K=4096,device_name=NVIDIA_H200,dtype=fp8_w8a8_channelwise.json",
            "sglang.gemm",
            "h200",
            {"N": 24896, "K": 4096, "dtype": "fp8_w8a8_channelwise"},
            rules.nearest,
        ),
        (
            "aiter/v0.1.5/ops/triton/configs/gemm/MI300X-GEMM-A16W16.json",
            "aiter.triton_gemm",
            "mi325x",
            {"kernel": "GEMM-A16W16", "N": 128, "K": 4096},
            rules.aiter_triton_gemm,
        ),
        (
            f"{AITER}/ops/triton/configs/moe/gfx950-MOE-DEFAULT.json",
            "aiter.triton_moe",
            "mi350x",
            {},
            rules.aiter_triton_moe,
        ),
    ],
    ids=["vllm", "sglang", "triton_gemm", "triton_moe"],
)
def test_json_files(file, op, target, family, rule):
    snapshot, table = snapshot_of(shared(file)), json.loads(shared(file).read_text())
    for m in EVERY_COUNT:
        assert ask(snapshot, op, target, m, **family).config == (rule(table, m) or {})
