"""How weights are stored: by `quantization_config`, by safetensors headers, and by those of a model on a hub."""

import contextlib
import hashlib
import http.server
import json
import random
import threading

import pytest
import torch
from safetensors.torch import save

from kernelpick.core import InputError
from kernelpick.engines.files import plan_files
from kernelpick.engines.planner.options import Options
from tests.engines.test_plan_models import DENSE, FP8, SPARSE, parts, why_not
from tests.support.harness import run, run_json

TWO = {"num_hidden_layers": 2}
FLOAT8 = {"type": "float", "num_bits": 8}
ONE_FP8 = {"quant_algo": "FP8"}
BLOCKS = FLOAT8 | {"strategy": "block", "block_structure": [128, 128]}
PROJECTIONS = {
    "self_attn.q_proj": (512, 256), "self_attn.k_proj": (128, 256), "self_attn.v_proj": (128, 256),
    "self_attn.o_proj": (256, 512),
}  # fmt: skip


@pytest.fixture
def plan(tmp_path):
    def of(config, tensors=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if tensors:
            (tmp_path / "model.safetensors").write_bytes(tensors if isinstance(tensors, bytes) else save(tensors))
        return plan_files([tmp_path], Options(**options))

    return of


def compressed(weights, targets=("Linear",), activations=FLOAT8):
    group = {"targets": list(targets), "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def quark(**scaling):
    tensors = {"weight": {"dtype": "fp8_e4m3", **scaling}, "input_tensors": {"dtype": "fp8_e4m3", "is_dynamic": True}}
    return {"quant_method": "quark", "global_quant_config": tensors}


def stored(module, n, k, form):
    def empty(*shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    tensors = {
        "bf16": {"weight": empty(n, k, dtype=torch.bfloat16)},
        "block": {"weight": empty(n, k, dtype=torch.float8_e4m3fn), "weight_scale_inv": torch.ones(n // 128, k // 128)},
        "channel": {"weight": empty(n, k, dtype=torch.float8_e4m3fn), "weight_scale": torch.ones(n, 1)},
        "mxfp4": {"weight": empty(n, k // 2, dtype=torch.int8), "scale": empty(n, k // 32, dtype=torch.uint8)},
        "gptq": {"qweight": empty(k // 8, n, dtype=torch.int32), "scales": torch.ones(k // 128, n)},
    }
    return {f"model.layers.{module}.{name}": tensor for name, tensor in tensors[form].items()}


def mixture(attention, experts):
    """Each has a form for each layer. The experts have Mixtral's names."""
    tensors = {}
    for layer, (outer, inner) in enumerate(zip(attention, experts, strict=True)):
        tensors |= stored(f"{layer}.block_sparse_moe.gate", 16, 256, "bf16")
        for name, shape in PROJECTIONS.items():
            tensors |= stored(f"{layer}.{name}", *shape, outer)
        for name in ("0.w1", "0.w2", "0.w3", "1.w1"):
            tensors |= stored(f"{layer}.block_sparse_moe.experts.{name}", 256, 256, inner)
    return tensors


def experts_of(planned):
    return [(shape.get("dtype", "bf16"), calls) for shape, calls in parts(planned, "experts")]


@pytest.mark.parametrize(
    ("keys", "refusal"),
    [
        ({"quantization_config": compressed(BLOCKS)}, None),
        ({"quantization_config": compressed(BLOCKS, [r"re:.*experts\.\d+\..*proj$"])}, None),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}}, None),
        ({"quantization_config": quark(qscheme="per_block", block_size=[128, 128])}, None),
        ({"quantization_config": quark(qscheme="per_channel")}, "fp8"),
        ({"quantization_config": FP8, "expert_dtype": "fp8"}, None),
        ({"quantization_config": FP8, "expert_dtype": "fp4"}, "mxfp4"),
        ({"quantization_config": compressed(FLOAT8 | {"strategy": "channel"})}, "fp8"),
        ({"quantization_config": compressed(BLOCKS | {"block_structure": [64, 64]})}, "fp8"),
        ({"quantization_config": compressed(BLOCKS | {"type": "int"})}, "int8"),
        ({"quantization_config": compressed(BLOCKS, activations=None)}, "fp8 with 16-bit activations"),
    ],
)
def test_only_block_fp8_experts_are_planned_as_that(plan, keys, refusal):
    if refusal is None:
        assert experts_of(plan(SPARSE | keys, engine="vllm")) == [("fp8_block", 8)]
    else:
        with pytest.raises(InputError, match=f"skipped the experts: the weights are {refusal},"):
            plan(SPARSE | keys, engine="vllm")


@pytest.mark.parametrize(
    ("section", "plain"),
    [
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"layers.3.self_attn.o_proj": ONE_FP8}}, 7),
        (compressed(BLOCKS, ["re:.*o_proj$"]), 0),
        (compressed(BLOCKS, ["model.layers.1.self_attn.o_proj", "model.layers.2.self_attn.o_proj"]), 6),
        ({"quant_method": "gptq", "bits": 4, "modules_in_block_to_quantize": [["self_attn.o_proj"]]}, 0),
    ],
)  # fmt: skip
def test_where_a_config_lists_what_is_quantised_the_rest_is_planned(plan, section, plain):
    planned = plan(DENSE | {"quantization_config": section})
    assert parts(planned, "attention qkv") == [({"n": 768, "k": 256}, 8)]
    assert sum(calls for _, calls in parts(planned, "attention output", "gemm")) == plain
    if "config_groups" in section:
        assert parts(planned, "attention output", "fp8_gemm") == [({"n": 256, "k": 512}, 8 - plain)]
    else:
        assert "the weights are" in why_not(planned, "attention output")


def test_what_is_not_understood_of_the_quantisation_is_named(plan):
    planned = plan(DENSE | {"quantization_config": FP8 | {"dynamic": {"-:.*mlp.*": {}}, "ignore": ["re:(a+)+b"]}})
    for part in ("quantization_config.dynamic", "'re:(a+)+b'"):
        assert "a dtype may be wrong" in why_not(planned, part)


@pytest.mark.parametrize("config", [{}, {"quantization_config": FP8}])
def test_the_headers_give_each_layers_dtype_whatever_the_config_says(plan, config):
    tensors = mixture(["bf16", "gptq", "bf16", "channel"], ["block", "bf16", "mxfp4", "block"])
    config = SPARSE | {"num_hidden_layers": 4} | config
    planned = plan(config, tensors)
    assert parts(planned, "attention qkv", "gemm") == [({"n": 768, "k": 256}, 2)]
    assert [calls for _, calls in parts(planned, "attention qkv", "fp8_gemm")] == [1]
    assert planned.to_dict()["models"][0]["dtypes_from"] == "headers"
    assert [each["part"] for each in planned.to_dict()["unaccounted"]] == ["what only the code of the model says"]
    for_vllm = plan(config, tensors, engine="vllm")
    assert experts_of(for_vllm) == [("fp8_block", 2), ("bf16", 1)]
    assert "the weights are mxfp4" in why_not(for_vllm, "the experts")


def test_the_headers_give_the_dtypes_of_modules_that_are_named_otherwise(plan):
    config = SPARSE | TWO | {"model_type": "mixtral", "num_local_experts": 16, "intermediate_size": 256}
    planned = plan(config, mixture(["bf16"] * 2, ["block", "bf16"]), engine="vllm")
    assert planned.to_dict()["models"][0]["layers_from"] == "modules"
    assert experts_of(planned) == [("fp8_block", 1), ("bf16", 1)]


def test_a_reading_is_held_against_the_checkpoint(plan):
    tensors = mixture(["bf16"] * 2, ["bf16"] * 2)
    weighed = plan(SPARSE | TWO, tensors).to_dict()["models"][0]["weight_bytes"]
    tensors |= stored("1.self_attn.indexer.wk", 128, 256, "bf16") | stored("0.self_attn.q_proj", 1024, 256, "bf16")
    planned = plan(SPARSE | TWO, tensors)
    assert "no key accounts for them" in why_not(planned, "self_attn.indexer.wk")
    assert "another size than the keys give" in why_not(planned, "attention qkv")
    assert planned.to_dict()["models"][0]["weight_bytes"] == weighed + 2 * 128 * 256


def test_a_damaged_header_leaves_the_configs_dtypes_and_says_so(plan):
    planned = plan(SPARSE | TWO, b"version https://git-lfs.github.com/spec/v1\n")
    assert "model.safetensors has no safetensors header" in " ".join(planned.remarks)
    assert parts(planned, "attention qkv") == [({"n": 768, "k": 256}, 2)]
    draw, whole = random.Random(0), save(mixture(["channel", "gptq"], ["block", "mxfp4"]))
    size, problems = int.from_bytes(whole[:8], "little"), 0
    for _ in range(60):
        header = json.loads(whole[8 : 8 + size])
        values = [None, 0, -1, "F8", "x" * 99, [], [0, 0], [1.5, 2], ["a"], [[1]], [2**70, 1], {}, [float("nan")] * 2]
        header[draw.choice(sorted(header))][draw.choice(["dtype", "shape"])] = draw.choice(values)
        text = json.dumps(header).encode()
        with contextlib.suppress(InputError):
            problems += "no safetensors header" in plan(SPARSE | TWO, len(text).to_bytes(8, "little") + text).to_yaml()
    assert 10 < problems < 60


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on this machine. It gives its files by path, and the bytes that it sent."""
    files, sent = {}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = files.get(self.path.replace("/resolve/main", ""))
            first, last = map(int, self.headers.get("range", f"bytes=0-{2**40}")[6:].split("-"))
            piece = (body or b"")[first : last + 1]
            self.send_response(404 if body is None else 206 if "range" in self.headers else 200)
            self.send_header("X-Error-Code", "EntryNotFound" if self.path.startswith("/lab/") else "RepoNotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(piece)))
            self.end_headers()
            if self.command == "GET":
                sent.append(len(piece))
                self.wfile.write(piece)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        yield files, sent
        server.shutdown()


def test_a_name_on_the_hub(hub):
    files, sent = hub
    files["/lab/Tiny-1.5B/config.json"] = json.dumps(SPARSE | TWO).encode()
    planned = run_json("plan", "lab/Tiny-1.5B", "--tp", 2)
    assert (planned["name"], planned["models"][0]["dtypes_from"]) == ("Tiny-1.5B-tp2", "config")
    assert "the hub gave no safetensors headers" in " ".join(planned["assumed"])
    files["/lab/Tiny-1.5B/model.safetensors"] = weights = save(mixture(["bf16"] * 2, ["block"] * 2))
    [experts] = run_json("plan", "lab/Tiny-1.5B", "--engine", "vllm")["workloads"]
    assert experts["shape"]["dtype"] == "fp8_block"
    assert sum(sent) < len(weights) / 10
    assert "the hub gave no config.json for that name" in run("plan", "other/model", status=2).stderr
    assert "no such file" in run("plan", "lab/config.json", status=2).stderr
