"""The plugin's FP8 linear layers, and its bf16 and FP8 experts, against the real Python files of each vLLM."""

import functools
import json
import os
from unittest import mock

import pytest
import torch

from kernelpick.core import KernelpickError
from kernelpick.core.hardware.target import CPU
from kernelpick.core.snapshot.document import shipped
from kernelpick.engines.vllm.ops import fp8_linear, stored_experts
from kernelpick.engines.vllm.releases import setting
from kernelpick.kernels import Inputs
from kernelpick.kernels.ops import moe_products, moe_route, moe_sort
from kernelpick.kernels.runtime import dispatch
from kernelpick.tuner import Campaign
from kernelpick.tuner.child.check import Case
from tests.engines.test_vllm_layers import census_of, run_checks, whys
from tests.support import real_vllm
from tests.support.harness import shared
from tests.support.kernel_checks import assert_near
from tests.support.vllm_fp8 import deep_gemm, triton_backends
from tests.support.vllm_winners import plugged_in, snapshot_for

BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
VOCABULARY = 384
FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
QUARK = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0, "is_dynamic": False}
EXPERTS = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": 8}
EXPERTS |= {"num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}


def compressed(weights, activations):
    group = {"targets": ["Linear"], "weights": FLOAT8 | weights, "input_activations": FLOAT8 | activations}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"all": group}}


CHECKPOINTS = [
    (BLOCK, "block"),
    (
        compressed(
            {"strategy": "block", "block_structure": [128, 128]},
            {"strategy": "group", "group_size": 128, "dynamic": True},
        ),
        "block",
    ),
    (compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}), "channel"),
    (
        {
            "quant_method": "quark",
            "global_quant_config": {"weight": QUARK, "input_tensors": QUARK | {"is_dynamic": True, "ch_axis": 1}},
            "layer_quant_config": {},
            "layer_type_quant_config": {},
            "exclude": ["lm_head"],
            "export": {"kv_cache_group": [], "pack_method": "reorder"},
        },
        "channel",
    ),
]
MIXTURES = [
    ("e4m3fn", {"quantization_config": BLOCK}, {}, [8, 128, 1, True]),
    ("e4m3fn", {"quantization_config": CHECKPOINTS[1][0] | {"ignore": ["re:.*(gate$|attn)"]}}, {}, [8, 128, 1, True]),
    ("e4m3fn", {"quantization_config": BLOCK}, {"enable_expert_parallel": True}, [4, 256, 2, False]),
    ("bf16", {"norm_topk_prob": False}, {}, [8, 128, 1, False]),
]


@pytest.mark.parametrize("release", ["0.26.0", pytest.param("0.36.0", marks=pytest.mark.thorough)])
def test_fp8_in_real_vllm(release, tmp_path):
    failures = real_vllm.call(release, run_own_checks, tmp_path, timeout_s=600)
    assert not failures, "\n".join(failures)


def run_own_checks(folder):
    from kernelpick.engines.vllm.driver import worker  # noqa: F401 - it registers the loader of random weights.

    with triton_backends():
        return run_checks(folder, globals())


def loaded(model, rank=0, **arguments):
    from kernelpick.engines.vllm.driver import RANDOM_WEIGHTS

    return real_vllm.rank_of(model, rank, load_format=RANDOM_WEIGHTS, **arguments)


def rows(*size):
    return torch.randn(*size, generator=torch.Generator().manual_seed(0)).bfloat16()


def counting(op):
    """Counts the calls of the op's PyTorch variant."""
    dispatch.current().start_afresh()
    return mock.patch.dict(op.runs, torch=mock.Mock(wraps=op.runs["torch"]))


def shapes_of(workloads, op):
    return [workload["shape"] for workload in workloads if workload["op"] == op.name]


def check_each_kind_of_checkpoint_is_taken_where_ours_won_and_gives_what_stock_gives(folder):
    for quantization, scaling in CHECKPOINTS:
        model = real_vllm.save_config(folder, "qwen3", quantization_config=quantization, attention_bias=True)
        workloads, inputs = census_of(model)["workloads"], [rows(3, 128), rows(5, 128), rows(2, 2, 128)]
        families = {
            (s["n"], s["k"], s["scaling"], s["x_scale"], s["bias"]) for s in shapes_of(workloads, fp8_linear.OP)
        }
        assert families >= {(512, 128, scaling, "given", scaling == "channel"), (128, 256, scaling, "given", False)}
        with loaded(model) as config:
            layer = real_vllm.load(config).model.layers[0].self_attn.qkv_proj
            wanted = [layer(x)[0] for x in inputs]
        with (
            plugged_in(snapshot_for(workloads, lambda op: [(1, 4, True), (5, 8, False)])) as lines,
            loaded(model) as config,
        ):
            layer = real_vllm.load(config).model.layers[0].self_attn.qkv_proj
            with counting(fp8_linear.OP) as runs, torch.compiler.set_stance("default"):
                torch.compiler.reset()
                compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
                for x, stock, calls in zip(inputs, wanted, (2, 2, 4), strict=True):
                    assert_near(layer(x)[0], stock, 0.01, quantization)
                    assert_near(compiled(x)[0], stock, 0.01, quantization)
                    assert runs["torch"].call_count == calls
        assert any("x linear (" in line and "kernel=" in line and "at 1 to 4 tokens" in line for line in lines), lines
        assert not [line for line in lines if "WARNING" in line or ("left" in line and "x linear" in line)], lines


def check_the_quantisation_is_ours_only_where_vllm_cannot_fuse_it(folder):
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8

    model, inputs = real_vllm.save_config(folder, "qwen3", quantization_config=BLOCK), [rows(3, 256), rows(5, 256)]
    with loaded(model) as config:
        layer = real_vllm.load(config).model.layers[0].self_attn.o_proj
        wanted = [layer(x)[0] for x in inputs]
    # On a GPU it is a kernel of vLLM's own, and not left to the compiler.
    with mock.patch.object(QuantFP8, "enabled", return_value=True):
        workloads = census_of(model)["workloads"]
        layers = {(w["shape"]["n"], w["shape"]["x_scale"]): w["layers"] for w in workloads if "kernel" in w["shape"]}
        assert layers == {(512, "given"): 4, (128, "exact"): 2, (128, "given"): 2}
        with (
            plugged_in(snapshot_for(workloads, lambda op: [(1, 4, True)])),
            loaded(model) as config,
            mock.patch.object(QuantFP8, "forward", QuantFP8.forward_native),
        ):
            layer = real_vllm.load(config).model.layers[0].self_attn.o_proj
            with counting(fp8_linear.OP) as runs:
                for x, stock in zip(inputs, wanted, strict=True):
                    assert_near(layer(x)[0], stock, 0.02)
                assert [call.args[1].dtype for call in runs["torch"].call_args_list] == [torch.bfloat16]


def check_evidence_against_another_kernel_takes_nothing(folder):
    model = real_vllm.save_config(folder, "qwen3", quantization_config=BLOCK)
    others = [
        w | {"shape": w["shape"] | {"kernel": "cutlass"}}
        for w in census_of(model)["workloads"]
        if "kernel" in w["shape"]
    ]
    with plugged_in(snapshot_for(others)):
        assert whys(census_of(model), "linear") == {"it is not tuned on cpu"}


def check_each_layer_that_is_declined(folder):
    from kernelpick.engines.vllm.census import census

    static = real_vllm.save_config(
        folder, "llama", quantization_config={"quant_method": "fp8", "activation_scheme": "static"}
    )
    with real_vllm.rank_of(static) as config:
        (why,) = whys(census(real_vllm.build(config), config), "linear")
    assert why.startswith("its FP8 kernel is")
    with loaded(real_vllm.save_config(folder, "qwen3", **EXPERTS, quantization_config=BLOCK)) as config:
        built = real_vllm.load(config)
        linear, layer = built.model.layers[0].self_attn.qkv_proj, built.model.layers[0].mlp.experts.routed_experts
        kernel, backend = linear.quant_method.fp8_linear, layer.quant_method.moe_kernel.impl
        parameter = functools.partial(torch.nn.Parameter, requires_grad=False)
        for kind, owner, name, value, why in [
            ("linear", linear, "weight_scale_inv", parameter(torch.ones(8, 2)), "neither by block of 128"),
            ("linear", linear, "weight_scale_inv", parameter(torch.ones(4, 1, dtype=torch.int32)), "packed"),
            ("linear", linear, "weight", parameter(linear.weight.view(2, 256, 128)), "reshaped"),
            ("linear", kernel.config, "out_dtype", torch.float16, "not bf16"),
            ("linear", config.compilation_config.pass_config, "fuse_gemm_comms", True, "communication"),
            ("experts", backend, "fused_experts", mock.Mock(), "its backend is Mock"),
            ("experts", backend, "prepare_finalize", mock.Mock(), "exchanged among ranks"),
            ("experts", backend.fused_experts.quant_config, "gemm1_clamp_limit", 7.0, "not plain SiLU"),
            ("experts", type(backend.fused_experts.quant_config), "block_shape", [64, 64], "neither bf16 nor block"),
            ("experts", layer, "activation", type(layer.activation).GELU, "not plain SiLU"),
            ("experts", layer.moe_config, "has_bias", True, "biases"),
            ("experts", layer, "apply_router_weight_on_input", True, "weights its inputs"),
        ]:
            with mock.patch.object(owner, name, value, create=name == "fuse_gemm_comms"):  # 0.36 has no such pass.
                assert any(why in each for each in whys(census(built, config), kind)), name
        with mock.patch.object(backend, "fused_experts", type("TritonOrDeepGemmExperts", (), {})()):
            assert whys(census(built, config), "experts") >= {"its backend is TritonOrDeepGemmExperts"}
            with mock.patch.dict(os.environ, VLLM_USE_DEEP_GEMM="1"):
                assert any("Unset that" in why for why in whys(census(built, config), "experts"))


def check_experts_keep_their_weights_and_go_back_to_vllm_by_size(folder):
    from vllm.forward_context import set_forward_context

    def outputs(config):
        runner = real_vllm.load(config).model.layers[0].mlp.experts
        with counting(moe_route.OP) as routes, counting(moe_sort.OP) as sorts, counting(moe_products.DOWN) as downs:
            for tokens in (4, 5, 16):
                with set_forward_context(None, config, num_tokens=tokens):
                    out = runner._apply_quant_method(rows(tokens, 128), rows(tokens, 8), None)[1].clone()
                yield out, [runs["torch"].call_count for runs in (routes, sorts, downs)]

    for dtype, changes, split, shard in MIXTURES:
        model = real_vllm.save_config(folder, "qwen3", **EXPERTS | changes)
        arguments = {"tensor_parallel_size": 2, "max_num_batched_tokens": 16, "max_model_len": 16, "max_num_seqs": 4}
        workloads = census_of(model, **arguments | split)["workloads"]
        (family,) = shapes_of(workloads, stored_experts.OP)
        assert [family[name] for name in ("experts", "inter_dim", "expert_ranks", "softmax_topk")] == shard
        assert [shape["dtype"] for shape in shapes_of(workloads, moe_products.GATE_UP)] == [dtype]
        with loaded(model, 1, **arguments | split) as config:
            wanted = list(outputs(config))
        snapshot = snapshot_for(workloads, lambda op: [(1, 4, True), (5, 8, False), (9, 64, True)])
        with (
            plugged_in(snapshot),
            mock.patch("torch.distributed.all_gather_object"),
            loaded(model, 1, **arguments | split) as config,
        ):
            got = list(outputs(config))
        # Only the first size is ours: the largest batch is always vLLM's. Our routing sorts too.
        assert [calls for _, calls in got] == [[1, 0, 1] if shard[-1] else [0, 1, 1]] * 3
        for (ours, _), (stock, _) in zip(got, wanted, strict=True):
            assert_near(ours, stock, 0.05, (dtype, split))


def check_vllms_own_kernels_pass_the_ops_checks(folder):
    block, mixture = (
        {"n": 200, "k": 256, "kernel": "triton"},
        {"model_dim": 256, "inter_dim": 128, "experts": 4, "top_k": 2},
    )
    channel = {"n": 48, "k": 80, "scaling": "channel", "x_scale": "given", "kernel": "torch", "bias": True}
    with real_vllm.rank_of(real_vllm.save_config(folder, "qwen3")):
        for op, family, ours in [
            (fp8_linear.OP, block, "torch"),
            (fp8_linear.OP, block | {"x_scale": "given"}, "torch"),
            (fp8_linear.OP, channel, "torch"),
            (stored_experts.OP, mixture, "stages"),
            (stored_experts.OP, mixture | {"expert_ranks": 2}, "stages"),
            (stored_experts.OP, mixture | {"dtype": "e4m3fn", "softmax_topk": True}, "stages"),
        ]:
            for tokens, edge_cases in ((1, False), (200, False), (5, True)):
                case = Case(op, op.spec.shape(family | setting() | {"tokens": tokens}), "cpu", 0, edge_cases)
                for variant in ("vllm", ours):
                    run = functools.partial(op.runs[variant], op.spec.variants[variant].complete({}, CPU).config)
                    assert case.check(run).problem is None, (family, variant, case.check(run))
        for op, family, found in [
            (fp8_linear.OP, block | {"kernel": "deepgemm"}, "kernel=triton"),
            (fp8_linear.OP, block | {"x_scale": "pow2"}, "x_scale=exact"),
            (stored_experts.OP, mixture | {"dtype": "e4m3fn", "x_scale": "pow2"}, "x_scale=exact"),
        ]:
            with pytest.raises(KernelpickError, match=f"the vLLM here has {found}"):
                Case(op, op.spec.shape(family | setting() | {"tokens": 1}), "cpu", 0)


@pytest.mark.thorough
def test_the_campaign_has_every_layer_of_its_two_models(tmp_path):
    configs = sorted(shared("fp8-models").glob("*.json"))
    found = real_vllm.call("0.26.0", families_with_deep_gemm, tmp_path, configs, timeout_s=600)
    ops, planned = shipped().ops, Campaign.from_file("vllm-qwen-fp8").workloads
    wanted = {(op, ops[op].family(shape)) for op, shape in found if shape.get("n") != VOCABULARY}
    assert len(wanted) == len(planned) - 3 - 2  # Those of the bf16 experts, and the heads, which are cut down here.
    assert wanted <= {(workload.op, ops[workload.op].family(workload.shape)) for workload in planned}


def families_with_deep_gemm(folder, configs):
    """Of one layer of each kind, with random weights, as vLLM loads them on an H100."""
    from kernelpick.engines.vllm.census import census
    from kernelpick.engines.vllm.driver import worker  # noqa: F401 - it registers the loader of random weights.

    found = []
    for path in configs:
        model = json.loads(path.read_text())
        text = model.get("text_config", model)
        text |= {"vocab_size": VOCABULARY, "num_hidden_layers": 1}
        if "layer_types" in text:
            text |= {"num_hidden_layers": 2, "layer_types": text["layer_types"][2:4]}
        (folder / "config.json").write_text(json.dumps(model))
        with triton_backends(), deep_gemm(), loaded(folder, language_model_only=True) as config:
            found += [(w["op"], w["shape"]) for w in census(real_vllm.load(config), config)["workloads"]]
    with triton_backends(), deep_gemm(), loaded(folder, language_model_only=True):
        for op in (fp8_linear.OP, stored_experts.OP):  # The tuner refuses a family that vLLM builds otherwise for it.
            shape = [shape for name, shape in found if name == op.name][-1]
            op.inputs(op.spec.shape(shape | {"tokens": 1}), Inputs("cpu"))
    return found


@pytest.mark.parametrize(("kernel", "strides"), [("triton", (2, 1)), ("cutlass", (1, 5)), ("deepgemm", (1, 8))])
def test_a_kernel_is_timed_on_scales_in_its_own_order(kernel, strides):
    scales = torch.rand(5, 2)
    laid_out = fp8_linear.scales_for({"scaling": "block", "kernel": kernel}, scales)
    assert laid_out.stride() == strides
    assert torch.equal(laid_out, scales)
