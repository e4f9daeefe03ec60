import csv
import gzip
import json
import os
import random
import threading

import pytest

from kernelpick.core import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.imported.rules import padded_sizes
from kernelpick.engines.aiter import logs
from kernelpick.engines.files import plan_files
from kernelpick.engines.planner.options import Options
from tests.support import real_aiter
from tests.support.harness import shared

FP8, FNUZ = "torch.float8_e4m3fn", "torch.float8_e4m3fnuz"
BF16 = (
    "[aiter] shape is M:5, N:96, K:256 dtype='torch.float16' otype='torch.float32' bias=True, scaleAB=False, "
    "bpreshuffle=False, not found tuned config in /my files/own.csv, will use default config! using torch solution:0"
)
MOE = (
    "[aiter] [fused_moe] using 1stage xbf16 default for ('gfx950', 256, 64, 512, 128, 8, 2, <ActivationType.Gelu: 1>, "
    f"'torch.bfloat16', '{FP8}', '{FP8}', 'QuantType.per_Token', True, False) "
)
EXPERTS = {"model_dim": 512, "inter_dim": 128, "expert": 8, "topk": 2, "act_type": "ActivationType.Gelu"}
EXPERTS |= {"q_dtype_a": FP8, "q_dtype_w": FP8, "q_type": "QuantType.per_Token"}


def miss(m, table="a8w8_blockscale", more=""):
    where = f"/tmp/aiter_configs/{table}_tuned_gemm.csv"
    return f"[aiter] shape is M:{m}, N:640, K:256, {more}not found tuned config in {where}, will use default config!"


LINES = [BF16, miss(3), miss(40), miss(3, "a8w8", f"q_dtype_w:{FP8}, "), miss(7, "a4w4_blockscale"), MOE]
PLANNED = [
    ("bf16_gemm", {"N": 96, "K": 256, "bias": True, "dtype": "torch.float16", "outdtype": "torch.float32"}, [5]),
    ("a8w8_blockscale_gemm", {"N": 640, "K": 256}, [3, 40]),
    ("a8w8_gemm", {"N": 640, "K": 256, "q_dtype_w": FP8}, [3]),
    ("a4w4_blockscale_gemm", {"N": 640, "K": 256}, [7]),
    ("fmoe", EXPERTS, [64]),
]


@pytest.fixture
def plan(tmp_path):
    def of(content, name="serve.txt", target=None, engine="aiter"):
        content = "\n".join(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return plan_files([tmp_path / name], Options(engine=engine, target=target and parse_target(target)))

    return of


def workloads(plan):
    found = plan.to_dict()["workloads"]
    return [
        (each["op"].removeprefix("aiter.").removesuffix("_kernels"), each["shape"], each["tokens"]) for each in found
    ]


def counts(plan):
    return [
        [tally[outcome] for outcome in ("planned", "duplicate", "skipped", "rejected")]
        for tally in plan.to_dict()["lists"]
    ]


def test_a_log_as_it_is_saved(plan):
    draw = random.Random(0)
    prefixes = [
        "",
        "\x1b[0;36m(Worker_TP1 pid=4)\x1b[0;0m ",
        "2026-01-02T03:04:05Z stderr F ",
        " 40%|██ | 2/5\r",
        "\0\0",
    ]
    others = ["INFO loading {'a': 1}", "", "M,N,K", miss(9).replace("not found tuned config", "found padded_M: 16")]
    for _ in range(40):
        lines = [draw.choice(prefixes) + line + draw.choice(["", " [repeated 7x]"]) for line in LINES * 2]
        for other in others:
            lines.insert(draw.randrange(len(lines)), other)
        if draw.random() < 0.3:
            lines = [json.dumps({"log": f"{line}\n"}).replace("<", r"\u003c").replace(">", r"\u003e") for line in lines]
        text = draw.choice(["\n", "\r\n", "\r", ""]).join(lines)
        data = text.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp437"]))
        planned = plan(draw.choice([data, gzip.compress(data)]), draw.choice(["out", "pod-json.log", "log.json"]))
        assert (workloads(planned), counts(planned)) == (PLANNED, [[6, 6, 0, 0]])


def test_a_line_that_is_cut_anywhere_is_never_misread(plan):
    for line in (BF16, miss(1234, "a8w8_blockscale_bpreshuffle"), MOE):
        start = line.index("M:" if "M:" in line else "using") + 5
        end = line.index(" config!") if "M:" in line else len(line.strip())
        cut = [line[:place] for place in range(start, end)]
        planned = plan([*cut, *(part + miss(3) for part in cut), line[start:]])
        assert workloads(planned) == [("a8w8_blockscale_gemm", {"N": 640, "K": 256}, [3])]
        assert counts(planned) == [[1, len(cut) - 1, 0, 2 * len(cut) + 1]]


def test_what_cannot_be_planned_is_shown_with_its_line(plan):
    batched = "[aiter] shape is B:2, M:1, N:8, K:8, not found tuned config in CKGEMM, will use default config!"
    planned = plan([miss(1), "", miss(2)[:30], miss(2).replace("a8w8_blockscale_", ""), batched, miss(0)])
    assert counts(planned) == [[1, 0, 1, 3]]
    text = "\n".join(planned.remarks)
    assert "rejected line 3: it looks like a miss, but is cut short or garbled: 'shape is M:2, N:640, K'" in text
    assert "rejected line 4: only its file's name tells" in text
    assert "skipped line 5: AITER's batched" in text


def test_the_target_decides_the_fp8_type_and_what_exists(plan):
    older = MOE.replace("'gfx950', 256", "304").replace("<ActivationType.Gelu: 1>", "'ActivationType.Gelu'")
    planned = plan([*LINES, older], target="mi300x")
    assert workloads(planned)[2:] == [
        ("a8w8_gemm", {"N": 640, "K": 256, "q_dtype_w": FNUZ}, [3]),
        ("fmoe", EXPERTS | {"q_dtype_a": FNUZ, "q_dtype_w": FNUZ}, [64]),
    ]
    assert "skipped line 5: AITER builds no FP4 kernels of this table for gfx942" in planned.remarks
    assert "skipped line 6: it was logged on gfx950:256, and --target is mi300x" in planned.remarks
    assert counts(plan([*LINES, older], target="gfx950")) == [[6, 0, 1, 0]]


@pytest.mark.parametrize(("largest", "most"), [(32, 32), (200, 28), (20000, 27)])
def test_many_sizes_become_the_few_that_aiter_pads_them_to(plan, largest, most):
    missed = random.Random(0).sample(range(1, largest + 1), min(largest, 2000))
    [(_, _, sizes)] = workloads(plan(list(map(miss, missed))))
    assert len(sizes) <= most
    assert all(set(padded_sizes(tokens, 640)) & set(sizes) for tokens in missed)


def test_a_log_from_a_pipe_whose_misses_come_late(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    text = f"{'x' * 3_000_000}\n" * 6 + miss(1)[:30] + "\n" + miss(1)
    threading.Thread(target=pipe.write_text, args=(text,), daemon=True).start()
    [tally] = plan_files([pipe], Options(engine="aiter")).to_dict()["lists"]
    assert (tally["planned"], tally["left_out"][0]["lines"]) == (1, [7])


def test_a_log_has_limits(plan, tmp_path, monkeypatch):
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(logs.MAX_CHARACTERS + 1)
    with pytest.raises(InputError, match="over the limit for a log, 1 GiB"):
        plan_files([tmp_path / "huge.log"], Options(engine="aiter"))
    monkeypatch.setattr(logs, "MAX_CHARACTERS", 10_000)
    with pytest.raises(InputError, match="over the limit for a log"):
        plan(gzip.compress("\n".join(LINES * 20).encode()))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (LINES, {"engine": None}, "add --engine aiter"),
        (LINES, {"target": "h100"}, "names an AMD GPU"),
        ("INFO started", {"name": "serve.log"}, "no miss is logged.*AITER_LOG_LEVEL"),
        (gzip.compress(BF16.encode())[:-9], {}, "cannot read .* ended before"),
        ("M,N,K\n1,2,3", {"name": "shapes.csv"}, "Put one in its name: bf16_untuned_gemm, a8w8_untuned_gemm"),
        ("M,N,K\n1,2,3", {"name": "a8w8_bpreshuffle_untuned_gemm.csv"}, "lacks the column q_dtype_w"),
        ("M,N,K,q_dtype_w\n1,2,3,int8", {"name": "a4w4_blockscale_untuned_gemm.csv"}, "Check its name"),
    ],
    ids=["engine", "target", "quiet", "gzip", "name", "column", "other_table"],
)
def test_a_mistake_is_named(plan, content, options, message):
    with pytest.raises(InputError, match=message):
        plan(content, **options)


def test_an_untuned_list_is_planned_under_the_key_that_aiter_asks_for(plan):
    header = "Token;model_dim;inter_dim;expert;topk;act_type;dtype;q_dtype_a;q_dtype_w;q_type;use_g1u1;doweight_stage1"
    rows = [f"{tokens};512;128;8;2;GELU;bf16;{FNUZ};{FNUZ};per_128x128;1;0" for tokens in (3, 4, 40000)]
    planned = plan([header, *rows], "mine.csv", "mi355x")
    assert workloads(planned) == [("fmoe", EXPERTS | {"q_type": "QuantType.per_1x128"}, [4, 32768])]
    assert workloads(plan("M,N,K\n3, 640, 256", "ds a8w8-blockscale-bpreshuffle-untuned-gemm (1).csv")) == [
        ("a8w8_blockscale_bpreshuffle_gemm", {"N": 640, "K": 256}, [3])
    ]


def test_the_sample_logs():
    paths = [shared("aiter-logs") / f"{name}.log" for name in ("plain", "log-more", "older-moe", "two-ranks")]
    planned = plan_files(paths, Options(engine="aiter"))
    assert counts(planned) == [[12, 0, 0, 0], [0, 2, 0, 0], [1, 0, 0, 0], [0, 8, 0, 2]]
    assert len({op for op, _, _ in workloads(planned)}) == 7


def test_every_untuned_row_of_the_samples_is_planned_or_is_of_a_table_that_is_not_tuned():
    paths = sorted(shared("aiter").rglob("*untuned*.csv"))
    planned = plan_files(paths, Options(engine="aiter", max_tokens=2**20))
    keys = {(op, shape.get("N"), shape.get("K"), size) for op, shape, sizes in workloads(planned) for size in sizes}
    for path, (new, again, skipped, rejected) in zip(paths, counts(planned), strict=True):
        rows = [line.split(",") for line in path.read_text().splitlines()[1:] if line.strip()]
        assert (new + again, skipped, rejected) == ((0, len(rows), 0) if "batched" in path.name else (len(rows), 0, 0))
        if "untuned_gemm" in path.name:
            table = "bf16_gemm" if "bf16" in path.name else path.name.partition("untuned")[0] + "gemm"
            assert {(table, int(n), int(k), int(m)) for m, n, k, *_ in rows} <= keys
    assert planned.to_yaml()


def test_a_config_gives_the_table_of_each_way_of_storing_weights(plan):
    model = {"hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    model |= {"torch_dtype": "float16", "num_local_experts": 8, "num_experts_per_tok": 2}
    int8 = {"weights": {"num_bits": 8, "type": "int", "strategy": "channel"}, "input_activations": {"num_bits": 8}}
    for stored, tables, experts in [
        ({}, {"bf16_gemm"}, ("torch.float16", "QuantType.No")),
        ({"quant_method": "fp8"}, {"bf16_gemm"}, (FNUZ, "QuantType.per_Tensor")),
        ({"quant_method": "fbgemm_fp8"}, {"bf16_gemm", "a8w8_bpreshuffle_gemm"}, (FNUZ, "QuantType.per_Token")),
        ({"config_groups": {"all": int8}}, {"bf16_gemm", "a8w8_gemm"}, ("torch.int8", "QuantType.per_Token")),
        ({"quant_method": "awq", "bits": 4}, {"bf16_gemm"}, None),
        ({"quant_method": "mxfp4"}, {"bf16_gemm"}, None),
    ]:
        planned = plan(json.dumps(model | {"quantization_config": stored}), "model.json", "mi300x")
        assert {op for op, _, _ in workloads(planned)} - {"fmoe"} == tables, stored
        found = [(shape["q_dtype_a"], shape["q_type"]) for op, shape, _ in workloads(planned) if op == "fmoe"]
        assert found == [experts] * bool(experts)
    assert "skipped the experts: AITER builds no FP4 kernels of this table for gfx942" in planned.remarks


@pytest.mark.parametrize(
    ("model", "tp", "op", "files"),
    [
        ("openai--gpt-oss-120b", 1, "fmoe", "gptoss_*_tuned_fmoe"),
        ("moonshotai--Kimi-K3", 8, "fmoe", "kimik3_fp4_tuned_fmoe"),
        ("deepseek-ai--DeepSeek-V3", 8, "fmoe", "tuned_fmoe"),
        ("deepseek-ai--DeepSeek-V3", 8, "a8w8_blockscale_gemm", "a8w8_blockscale_tuned_gemm_ds_v3"),
    ],
)
def test_a_config_predicts_keys_that_aiters_authors_tuned(model, tp, op, files):
    paths = [path for root in (shared("aiter"), real_aiter.source() / "aiter") for path in root.rglob(f"{files}.csv")]
    rows = [row for path in paths for row in csv.DictReader(path.read_text().splitlines(), skipinitialspace=True)]
    config = shared("models", "aiconfigurator", f"{model}_config.json")
    planned = plan_files([config], Options(tp, engine="aiter", target=parse_target("mi355x")))
    shapes = [shape for name, shape, _ in workloads(planned) if name == op]
    assert shapes
    assert [s for s in shapes if not any(all(row.get(name) == str(s[name]) for name in s) for row in rows)] == []
