"""The SGLang plugin, against the real Python files of each release.

Importing SGLang takes seconds, so the `check_*` functions of a release all run in one child process.
"""

import contextlib
import functools
import importlib
import os
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kernelpick.core import KernelpickError
from kernelpick.core.errors import InputError
from kernelpick.core.hardware.target import CPU
from kernelpick.engines.comparison import measuring, verdict
from kernelpick.engines.comparison.job import EngineJob
from kernelpick.engines.plugin.layer import kept_on
from kernelpick.engines.plugin.ops.stored_experts import run_experts
from kernelpick.engines.sglang.ops import dense, experts, fp8_linear, gdn, stored_experts, topk
from kernelpick.engines.sglang.releases import setting
from kernelpick.kernels.runtime import dispatch
from kernelpick.tuner.child.check import Case
from tests.engines import test_vllm_layers
from tests.engines.test_vllm_fp8 import BLOCK, CHECKPOINTS, EXPERTS
from tests.engines.test_vllm_layers import INTER_DIM, checkpoint, counts, whys
from tests.support import real_sglang, real_vllm, vllm_winners
from tests.support.kernel_checks import assert_near
from tests.support.sglang_fp8 import gpu_paths
from tests.support.vllm_winners import snapshot_for

plugged_in = functools.partial(vllm_winners.plugged_in, engine="sglang")


@pytest.mark.parametrize("release", real_sglang.RELEASES)
def test_the_plugin_in_real_sglang(release, tmp_path):
    failures = real_sglang.call(release, run_checks, tmp_path, __name__, timeout_s=600)
    assert not failures, "\n".join(failures)


def run_checks(folder, module):
    checks = vars(importlib.import_module(module))
    import plain_cpu

    plain_cpu.prepare()
    plain_cpu.fork()
    return test_vllm_layers.run_checks(folder, checks)


def gpt_oss(folder, **changes):
    return real_vllm.save_config(folder, "gpt-oss", **{"intermediate_size": INTER_DIM, "swiglu_limit": 7.0} | changes)


def census_of(model, rank=0, **options):
    from kernelpick.engines.sglang.census import census

    with real_sglang.rank_of(model, rank, **options) as config:
        return census(real_sglang.load(config).model, config)


@contextlib.contextmanager
def counted(op, variant):
    ours = mock.Mock(wraps=op.runs[variant])
    with mock.patch.dict(op.runs, {variant: ours}):
        dispatch.current().start_afresh()
        yield ours


def engine_on(model, **options):
    from kernelpick.engines.sglang.driver.engine import SglangEngine

    tp, options = options.pop("tp", 1), real_sglang.ON_CPU | options
    return contextlib.closing(SglangEngine(EngineJob("sglang", model, [8], 256, options, tp, random_weights=True)))


def check_nothing_is_hooked_without_the_variable(folder):
    from sglang.srt.plugins import HookRegistry, load_plugins, load_plugins_by_group

    assert "kernelpick" in load_plugins_by_group("sglang.srt.plugins")
    with mock.patch.dict(os.environ, KERNELPICK_SOURCE="http://127.0.0.1:9"):
        load_plugins()
    assert not HookRegistry._hooks
    found = census_of(gpt_oss(folder))
    assert (found["snapshot"], found["taken"]) == (None, [])


def check_only_the_kinds_that_are_named_are_hooked(folder):
    from sglang.srt.plugins import HookRegistry

    from kernelpick.engines.sglang import hooks

    with (
        mock.patch.dict(hooks._registered, clear=True),
        mock.patch.object(HookRegistry, "register") as register,
        mock.patch.object(hooks, "_worker"),
    ):
        hooks.install({"head"})
    assert [call.args[0] for call in register.call_args_list] == [*hooks._ESSENTIAL, hooks.HEAD.target]


def check_a_whole_engine_agrees_with_stock(folder):
    model = gpt_oss(folder)

    def scored():
        with engine_on(model) as engine, mock.patch.object(measuring, "_SCORED_PROMPTS", 8):
            steps = engine.generate(measuring.prompts_for(engine, 8, 4, 0), 3).steps
            assert [requests for _, requests in steps] == [8, 8, 8] and 0 < steps[0][0] < steps[2][0]
            return measuring.score(engine, [8]), engine.describe()["census"]

    stock, census = scored()
    with plugged_in(snapshot := snapshot_for(census["workloads"])):
        tuned, census = scored()
    assert (census["snapshot"], census["left"]) == (snapshot.digest, [])
    assert counts(census["taken"]) == {"linear": 4, "router": 2, "experts": 2, "head": 1}
    agreed = verdict.agreement(stock, tuned)
    assert agreed.spread > 0.3 and agreed.stock_own < 0.02
    assert [0 < path.relative < 0.03 for path in agreed.paths] == [True, True], agreed


def check_what_is_taken_and_left_is_said(folder):
    model = gpt_oss(folder)
    workloads = census_of(model)["workloads"]
    with plugged_in(snapshot := snapshot_for(workloads), apply="topk,head") as lines:
        found = census_of(model)
    assert counts(found["taken"]) == {"topk": 2, "head": 1}
    assert f"INFO kernelpick: snapshot {snapshot.digest[:12]} on cpu, for SGLang {setting()['release']}" in lines
    assert whys(found, "experts") == {"KERNELPICK_APPLY leaves it out"}

    with plugged_in(snapshot_for(workloads, lambda op: [(1, 8, True)])) as lines:
        found = census_of(model)
    assert ["at 9 to 512 tokens" in why for why in whys(found, "experts")] == [True]
    command = f"kernelpick accelerate {model} --engine sglang -o winners.json --engine-arg chunked_prefill_size=512"
    assert f"INFO kernelpick: to tune them: {command}" in lines


def check_a_size_that_ours_lost_goes_back_to_sglang(folder):
    model = real_vllm.save_config(folder, "qwen3", tie_word_embeddings=True)
    snapshot = snapshot_for(census_of(model)["workloads"], lambda op: [(1, 4, True), (5, 8, False)])
    with plugged_in(snapshot), real_sglang.rank_of(model) as config:
        built = real_sglang.load(config).model
        layer = built.model.layers[0].mlp.down_proj
        layer.weight.normal_(), built.lm_head.weight.normal_()
        with counted(dense.LINEAR, "torch") as ours:
            for size, calls in [((4,), 1), ((5,), 1), ((9,), 1), ((2, 2), 2)]:
                x = torch.randn(*size, 512)[..., ::2].bfloat16()
                assert_near(layer(x)[0], x.float() @ layer.weight.float().T, 0.01)
                assert ours.call_count == calls
            assert layer(x[:0])[0].shape == (0, 2, 128)
            traced = torch.compile(lambda x: layer.quant_method.apply(layer, x), backend="eager", fullgraph=True)
            with torch.compiler.set_stance("default"):
                assert_near(traced(x), x.float() @ layer.weight.float().T, 0.01)
            assert ours.call_count == 2
        with counted(dense.HEAD, "torch") as ours:
            for tokens in (3, 5):
                x = torch.randn(tokens, 128).bfloat16()
                logits = built.logits_processor._compute_lm_head(x, built.lm_head)
                assert_near(logits, x.float() @ built.lm_head.weight.float().T, 0.01)
                assert ours.call_count == 1


def check_shards_add_up_to_what_stock_gives(folder):
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config, Mxfp4MoEMethod
    from sglang.srt.model_loader import loader

    from kernelpick.engines.sglang.census import census

    model, x = gpt_oss(folder), torch.randn(7, 128, generator=torch.Generator().manual_seed(1)).bfloat16()

    def output(rank, padded=False, **options):
        create = Mxfp4MoEMethod.create_weights

        def as_on_a_gpu(method, **sizes):
            inner = sizes["intermediate_size_per_partition"]
            wider = {"hidden_size": 256 if padded else 128, "intermediate_size_per_partition": -(-inner // 64) * 64}
            create(method, **sizes | wider)

        with (
            real_sglang.rank_of(model, rank, **options) as config,
            mock.patch.object(loader, "initialize_dummy_weights", lambda built: built.load_weights(checkpoint(0))),
            mock.patch.object(Mxfp4MoEMethod, "create_weights", as_on_a_gpu),
            torch.no_grad(),
        ):
            built = real_sglang.load(config).model
            block = built.model.layers[0].mlp
            wide = torch.nn.functional.pad(x, (0, 128 * padded))
            return block.experts(wide, block.topk(x, block.router(x)[0])).float(), census(built, config), built

    wanted = output(0)[0]
    for split, shard in [
        ({"tp_size": 1}, {"experts": 8, "inter_dim": 224, "expert_ranks": 1}),
        ({"tp_size": 2}, {"experts": 8, "inter_dim": 128, "expert_ranks": 1}),
        ({"tp_size": 2, "ep_size": 2}, {"experts": 4, "inter_dim": 224, "expert_ranks": 2}),
    ]:
        with real_sglang.rank_of(model, **split) as config, loader.set_default_torch_dtype(torch.bfloat16):
            workloads = census(
                loader._initialize_model(config, loader.LoadConfig(), Mxfp4Config(is_checkpoint_mxfp4_serialized=True)),
                config,
            )["workloads"]
        assert shard.items() <= next(w for w in workloads if w["op"] == experts.OP.name)["shape"].items()
        total = 0
        for rank in range(split["tp_size"]):
            with plugged_in(snapshot_for(workloads)):
                part, found, built = output(rank, padded=True, **split)
            assert not found["left"], found["left"]
            total = total + part
        assert_near(total, wanted, 0.02, split)
    with real_sglang.rank_of(model), pytest.raises(KernelpickError, match="Restart with the new weights"):
        built.load_weights(checkpoint(1))


@contextlib.contextmanager
def randomly_filled(model, rank=0, **options):
    from sglang.srt.model_loader import loader

    from kernelpick.engines.sglang.driver.weights import fill_randomly

    with (
        gpu_paths(),
        real_sglang.rank_of(model, rank, **options) as config,
        mock.patch.object(loader, "initialize_dummy_weights", lambda built: fill_randomly(built, 1)),
        torch.no_grad(),
    ):
        yield real_sglang.load(config).model, config


def in_whole_blocks(folder, **changes):
    """In a new folder, since SGLang remembers a folder's config."""
    return real_vllm.save_config(tempfile.mkdtemp(dir=folder), "qwen3", num_hidden_layers=1, head_dim=128, **changes)


def check_fp8_linear_layers_size_by_size(folder):
    from kernelpick.engines.sglang.census import census

    for quantisation, scaling in CHECKPOINTS[:3]:
        changes = {"quantization_config": quantisation, "attention_bias": True}
        model = in_whole_blocks(folder, **changes)
        inputs = [torch.randn(*size, 128).bfloat16() for size in [(4,), (5,), (2, 2)]]
        with randomly_filled(model) as (built, config):
            wanted = [built.model.layers[0].self_attn.qkv_proj(x)[0] for x in inputs]
            workloads = [own for own in census(built, config)["workloads"] if own["op"] == fp8_linear.OP.name]
        found = {(own["shape"]["scaling"], own["shape"]["bias"]) for own in workloads}
        assert found == {(scaling, False), (scaling, True)}, found
        snapshot = snapshot_for(workloads, lambda op: [(1, 4, True), (5, 8, False)])
        with plugged_in(snapshot) as lines, randomly_filled(model) as (built, config):
            assert counts(census(built, config)["taken"]) == {"linear": 4}
            layer = built.model.layers[0].self_attn.qkv_proj
            with counted(fp8_linear.OP, "torch") as ours:
                for x, stock, calls in zip(inputs, wanted, [1, 1, 2], strict=True):
                    assert_near(layer(x)[0], stock.float(), 0.02, scaling)
                    assert ours.call_count == calls
        assert not [line for line in lines if line.startswith("WARNING")], lines


def check_fp8_layers_that_are_left(folder):
    from sglang.srt.layers.quantization import fp8_utils

    from kernelpick.engines.sglang.census import census
    from kernelpick.engines.sglang.layers import dense as layers
    from kernelpick.engines.sglang.layers.limits import SetUp

    model = in_whole_blocks(folder, quantization_config=BLOCK)
    with randomly_filled(model) as (built, config):
        layer, product = built.model.layers[0].mlp.down_proj, "w8a8_block_fp8_linear"
        method = layer.quant_method
        for owner, name, value, why in [
            (method, product, fp8_utils.aiter_w8a8_block_fp8_linear, "its FP8 kernel is aiter"),
            (method, product, functools.partial(print), "its FP8 kernel is not one of ours"),
            (method, "use_marlin", True, "its FP8 kernel is marlin"),
            (method, "weight_block_size", [64, 128], "its scales are neither by block of 128 nor by token and channel"),
            (layer.weight_scale_inv, "data", layer.weight_scale_inv.half(), "its scales are packed"),
            (config, "dtype", torch.float16, "its input is not bf16"),
        ]:
            before = getattr(owner, name)
            setattr(owner, name, value)
            assert why in whys(census(built, config), "linear")
            setattr(owner, name, before)
        # DeepGEMM compiles at its first call, which must come before the first request.
        setattr(method, product, mock.Mock(__name__=fp8_utils.deepgemm_w8a8_block_fp8_linear_with_fallback.__name__))
        with mock.patch("kernelpick.engines.sglang.layers.fp8_linear.our_fp8_product"):
            layers.describe_linear("down_proj", layer, SetUp(config)).rehearse(1)
        getattr(method, product).assert_called_once()


def check_stored_experts_size_by_size(folder):
    from kernelpick.engines.sglang.census import census

    inputs = [torch.randn(tokens, 128).bfloat16() for tokens in (4, 5)]

    def outputs(built):
        block = built.model.layers[0].mlp
        return [block.experts(x.clone(), block.topk(x, block.gate(x)[0])) for x in inputs]

    for changes, split, shard in [
        ({"quantization_config": BLOCK}, {}, {"dtype": "e4m3fn", "experts": 8, "expert_ranks": 1}),
        ({}, {"tp_size": 2, "ep_size": 2}, {"dtype": "bf16", "experts": 4, "expert_ranks": 2}),
    ]:
        model = in_whole_blocks(folder, **EXPERTS | changes)
        with randomly_filled(model, len(split) // 2, **split) as (built, config):
            wanted, workloads = outputs(built), census(built, config)["workloads"]
        (workload,) = (own for own in workloads if own["op"] == stored_experts.OP.name)
        assert shard.items() <= workload["shape"].items()
        with (
            plugged_in(snapshot_for([workload], lambda op: [(1, 4, True), (5, 8, False)])) as lines,
            randomly_filled(model, len(split) // 2, **split) as (built, config),
            mock.patch("kernelpick.engines.sglang.layers.stored_experts.run_experts", wraps=run_experts) as ours,
        ):
            assert counts(census(built, config)["taken"]) == {"experts": 1}
            for got, stock in zip(outputs(built), wanted, strict=True):
                assert_near(got, stock.float(), 0.1 if changes else 0.02, shard)
            assert ours.call_count == 1
        assert not [line for line in lines if line.startswith("WARNING")], lines

    with randomly_filled(model) as (built, config):
        layer = built.model.layers[0].mlp.experts
        for owner, name, value, why in [
            (layer.moe_runner_config, "activation", "gelu", "it sets activation"),
            (layer.moe_runner_config, "swiglu_limit", 7.0, "it sets swiglu_limit"),
            (layer.moe_runner_config, "routed_scaling_factor", 2.5, "it scales its sum"),
            (layer.quant_method, "w13_swiglu_interleaved", True, "its weights are padded or interleaved"),
            (layer.quant_method.runner, "runner_backend", SimpleNamespace(value="aiter"), "its backend is aiter"),
        ]:
            with mock.patch.object(owner, name, value, create=True):
                assert whys(census(built, config), "experts") == {why}


def taken_alone(module, config):
    """The census of a module that is no whole model, after the plugin has had it."""
    from kernelpick.engines.sglang import hooks
    from kernelpick.engines.sglang.census import census

    hooks._load_model(lambda runner: None, SimpleNamespace(model=module, model_config=config))
    return census(module, config)


def check_top_k_beside_sglangs_experts(folder):
    from sglang.srt.layers.moe.topk import TopK

    from kernelpick.engines.sglang.census import census

    grouped = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    grouped |= {"correction_bias": torch.randn(16) / 10}
    with real_sglang.rank_of(gpt_oss(folder)) as config:
        for rule in ({}, grouped, grouped | {"apply_routed_scaling_factor_on_output": True}):
            block = torch.nn.ModuleDict({"gate": torch.nn.Linear(8, 16), "topk": TopK(3, layer_id=0, **rule)})
            x, logits = torch.zeros(3, 8), torch.randn(3, 16)
            wanted, found = block.topk(x, logits), census(block, config)
            assert not found["taken"] and found["workloads"], found
            with plugged_in(snapshot_for(found["workloads"], lambda op: [(1, 3, True)])):
                assert counts(taken_alone(block, config)["taken"]) == {"topk": 1}
                with mock.patch("kernelpick.engines.sglang.layers.topk.route", wraps=topk.route) as ours:
                    got = block.topk(x, logits)
                    block.topk(x.repeat(2, 1), logits.repeat(2, 1))
                    block.topk(x, logits.bfloat16())
                assert ours.call_count == 1
            shares = [topk.as_shares(each.topk_ids, each.topk_weights, logits) for each in (got, wanted)]
            assert_near(*shares, 1e-5)

        block.topk = TopK(3, layer_id=0, **grouped)
        scaled = lambda _, __, chosen: chosen._replace(topk_weights=2.5 * chosen.topk_weights)  # noqa: E731
        block.topk.register_forward_hook(scaled)  # As AITER's kernel does, unasked.
        assert whys(census(block, config), "topk") == {"its routing is not one of ours"}


def hybrid():
    heads = {"linear_num_key_heads_cpu": 2, "linear_num_value_heads_cpu": 4}  # A runner on a CPU would add these.
    return real_vllm.MODELS["qwen3.5"]["text_config"] | heads | {"full_attention_interval": 2}


def check_one_ranks_share_of_a_hybrid_model(folder):
    changes = hybrid() | {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}
    changes |= {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    found = census_of(real_vllm.save_config(folder, "qwen3", **changes), 1, tp_size=2, disable_radix_cache=True)
    shapes = {workload["op"]: workload["shape"] for workload in found["workloads"]}
    assert {"key_heads": 1, "value_heads": 2, "state_dtype": "fp32"}.items() <= shapes[gdn.OP.name].items()
    assert {"experts": 16, "top_k": 4, "scoring": "softmax"}.items() <= shapes[topk.OP.name].items()
    assert shapes[dense.HEAD.name]["n"] == 256
    assert {"experts": 16, "inter_dim": 32, "dtype": "bf16"}.items() <= shapes[stored_experts.OP.name].items()


def check_a_vision_tower_is_not_tuned(folder):
    model = real_vllm.save_config(folder, "qwen3.5", text_config=hybrid())
    found = census_of(model, disable_radix_cache=True, enable_multimodal=False)
    outside = [entry for entry in found["left"] if entry["why"] == "it is outside the language model"]
    assert counts(outside) == {"linear": 12}  # A block's four, and two in each of four mergers.
    linear = [workload for workload in found["workloads"] if workload["op"] == dense.LINEAR.name]
    assert linear and not any(workload["shape"]["bias"] for workload in linear)  # Only the tower has biases.


def check_the_gated_delta_net(folder):
    from sglang.srt.layers.attention.linear.kernels import gdn_triton
    from sglang.srt.layers.radix_linear_attention import RadixLinearAttention

    from kernelpick.engines.sglang.census import census

    a_log, dt_bias = torch.nn.Parameter(torch.randn(2)), torch.randn(2)
    packed, a, b, state = torch.randn(3, 512), torch.randn(3, 2), torch.randn(3, 2), torch.randn(4, 2, 128, 128)
    given = {"A_log": a_log, "dt_bias": dt_bias, "scale": 128**-0.5, "ssm_states": state, "num_v_heads": 2}
    given |= {"cache_indices": torch.tensor([3, 0, -1]), "head_v_dim": 128}
    # Both kernels need a GPU. What is checked here is that each is given the same tensors.
    name = "fused_recurrent_gated_delta_rule_packed_decode"
    with real_sglang.rank_of(gpt_oss(folder)) as config, mock.patch.object(gdn_triton, name, create=True) as theirs:
        layer = RadixLinearAttention(0, 1, 1, 2, 128, 128, 128, A_log=a_log, dt_bias=dt_bias)
        wanted = gdn_triton.TritonGDNKernel().packed_decode(packed, a, b, **given)
        with (
            plugged_in(snapshot_for(census(layer, config)["workloads"])),
            mock.patch("kernelpick.engines.plugin.layer._evidence", return_value=([(1, 8)], "", False)),
            mock.patch("kernelpick.engines.sglang.layers.gdn.is_ours", return_value=True),
            mock.patch.dict(gdn.OP.__dict__, dispatch=mock.Mock()),
        ):
            assert counts(taken_alone(layer, config)["taken"]) == {"gdn": 1}
            got = gdn_triton.TritonGDNKernel().packed_decode(packed, a, b, **given)
            gdn_triton.TritonGDNKernel().packed_decode(packed, a, b, **given | {"scale": 1.0})
            (ours,) = gdn.OP.dispatch.call_args_list
    assert theirs.call_count == 2 and (got.shape, got.stride()) == (wanted.shape, wanted.stride())
    names = ("mixed_qkv", "a", "b", "dt_bias", "A_log", "ssm_state_indices", "initial_state")
    torch.testing.assert_close(ours.args[:7], tuple(theirs.call_args_list[0].kwargs[name] for name in names))


def check_each_set_up_that_is_declined(folder):
    from sglang.srt.runtime_context import get_context

    from kernelpick.engines.sglang.census import census

    with real_sglang.rank_of(gpt_oss(folder)) as config:
        built, arguments = real_sglang.load(config).model, get_context().resolved_server_args_dict()
        cases = [
            ("linear", "enable_lora", True, "LoRA"),
            ("linear", "enable_torch_compile", True, "torch-compile"),
            ("linear", "enable_deterministic_inference", True, "deterministic"),
            ("linear", "enable_two_batch_overlap", True, "overlap"),
            ("linear", "enable_symm_mem", True, "symmetric"),
            ("linear", "cpu_offload_gb", 1, "offloaded"),
            ("linear", "weight_cache_mode", "daemon", "through a cache"),
            ("linear", "bf16_gemm_backend", "cutedsl", "--bf16-gemm-backend"),
            ("head", "enable_fp32_lm_head", True, "fp32"),
            ("topk", "enable_eplb", True, "load balancing"),
            ("experts", "moe_a2a_backend", "deepep", "--moe-a2a-backend"),
            ("experts", "moe_dp_size", 2, "data or context"),
            ("experts", "enable_return_routed_experts", True, "recorded"),
            ("experts", "load_format", "sharded_state", "--load-format is sharded_state"),
        ]
        if setting()["release"] != real_sglang.RELEASES[0]:
            cases += [("head", "enable_amd_monokernel", True, "monokernel")]
            cases += [("experts", "startup_weight_load_mode", "overlap", "while the engine starts")]
        with mock.patch.object(built.model.layers[0].mlp.experts.moe_runner_config, "gemm1_clamp_limit", 9.0):
            assert "its activation is not one of ours" in whys(census(built, config), "experts")
        for kind, name, value, why in cases:
            assert name in arguments, name
            with mock.patch.object(
                type(get_context()), "resolved_server_args_dict", return_value=arguments | {name: value}
            ):
                assert [why in each for each in whys(census(built, config), kind)] == [True], name
    assert whys(census_of(gpt_oss(folder), moe_runner_backend="triton"), "experts") == {"--moe-runner-backend is set"}


def check_trouble_costs_one_warning(folder):
    model = gpt_oss(folder)
    snapshot = snapshot_for(census_of(model)["workloads"])
    (folder / "bad.json").write_text(snapshot.to_json()[:-9])
    for source, version, said in [
        (str(folder / "bad.json"), setting()["release"], "is damaged"),
        (snapshot, "0.5.170", "SGLang 0.5.170 is not a release"),
    ]:
        with contextlib.ExitStack() as stack:
            with mock.patch("sglang.__version__", version):
                lines = stack.enter_context(plugged_in(source))
            assert not census_of(model)["taken"]
        assert [said in line for line in lines if line.startswith("WARNING")] == [True], lines

    broken = mock.patch.dict(dense.LINEAR.runs, torch=mock.Mock(side_effect=RuntimeError("will not compile")))
    with plugged_in(snapshot) as lines, broken, real_sglang.rank_of(model) as config:
        layer, x = real_sglang.load(config).model.model.layers[0].self_attn.qkv_proj, torch.ones(1, 128).bfloat16()
        assert torch.equal(layer(x)[0], torch.nn.functional.linear(x, layer.weight, layer.bias))
        assert ["will not compile" in line for line in lines if line.startswith("WARNING")] == [True]
        with mock.patch("kernelpick.engines.sglang.layers.dense.our_product", side_effect=KeyError("odd")) as ours:
            for _ in range(2):
                assert torch.equal(layer(x)[0], torch.nn.functional.linear(x, layer.weight, layer.bias))
    assert sum("after KeyError" in line for line in lines) == 1
    assert (ours.call_count, kept_on(layer).why) == (1, "it failed with KeyError: 'odd'")


def check_a_hook_that_did_not_take_effect_is_reported(folder):
    from sglang.srt.plugins import HookRegistry

    from kernelpick.engines.sglang import hooks

    model = gpt_oss(folder)
    snapshot = snapshot_for(census_of(model)["workloads"])
    decode = SimpleNamespace(forward_mode=SimpleNamespace(is_cuda_graph=lambda: True), input_ids=[1, 2, 3])
    with plugged_in(snapshot) as lines, real_sglang.rank_of(model) as config:
        with mock.patch.object(HookRegistry, "_patched", HookRegistry._patched - {hooks.HEAD.target}):
            runner = real_sglang.load(config)
        attention = runner.model.model.layers[0].self_attn
        attention.qkv_proj(torch.ones(1, 128).bfloat16()), attention.o_proj(torch.ones(1, 256).bfloat16())
        with mock.patch("kernelpick.kernels.report_step") as report:
            hooks._step(lambda *_: None, runner, decode)
    report.assert_called_once_with(3)
    assert f"INFO kernelpick: left 1 x head: SGLang did not apply the hook on {hooks.HEAD.target}" in lines
    assert ["2 x router" in line for line in lines if line.startswith("WARNING")] == [True], lines

    with plugged_in(snapshot) as lines, mock.patch.object(HookRegistry, "_patched", set()):
        assert not census_of(model)["taken"]
    assert ["did not apply the hook" in line for line in lines if line.startswith("WARNING")] == [True], lines
    assert "No module named" in hooks._register("sglang.srt.layers.gone.Layer.forward", print)


def check_sglangs_own_rows_for_aiter_are_kept(folder):
    from sglang.srt.plugins import HookRegistry

    from kernelpick.engines.aiter import start_up
    from kernelpick.engines.sglang import hooks

    name, seen = "AITER_CONFIG_GEMM_BF16", []
    with (
        plugged_in(snapshot_for([]), KERNELPICK_AITER_TABLES="{}", **{name: "ours.csv"}),
        mock.patch.object(start_up, "provide_tables", lambda *_: seen.append(os.environ[name])),
    ):
        hooks._with_our_rows(lambda: os.environ.setdefault(name, "sglangs.csv"))
    assert seen == ["sglangs.csv"]
    has_rows = setting()["release"] != real_sglang.RELEASES[0]
    assert (f"{hooks._OWN_TABLES}.install_aiter_tuned_tables" in HookRegistry._patched) == has_rows


def check_the_driver_names_a_bad_option(folder):
    with pytest.raises(InputError, match="SGLang has no option max_model_len"):
        engine_on(gpt_oss(folder), max_model_len=8)


# Last, since the tuner's one rank stays for the life of the process.
def check_sglangs_own_kernels_pass_the_ops_checks(folder):
    mixture, routing = {"model_dim": 128, "inter_dim": 96, "experts": 8, "top_k": 4}, {"experts": 32, "top_k": 4}
    for op, family, ours in [
        (dense.LINEAR, {"n": 520, "k": 128, "bias": True}, []),
        (dense.ROUTER, {"n": 16, "k": 128, "bias": True}, []),
        (dense.HEAD, {"n": 520, "k": 128}, []),
        (experts.OP, mixture, ["stages"]),
        (experts.OP, mixture | {"expert_ranks": 2}, ["stages"]),
        (topk.OP, routing | {"dtype": "bf16"}, ["routing"]),
        (topk.OP, routing | {"scoring": "sigmoid", "groups": 4, "top_groups": 2}, ["routing"]),
        (fp8_linear.OP, {"n": 200, "k": 256, "bias": True, "kernel": "triton"}, ["torch"]),
        (fp8_linear.OP, {"n": 208, "k": 144, "bias": True, "scaling": "channel", "kernel": "cutlass"}, ["torch"]),
        (stored_experts.OP, mixture | {"expert_ranks": 2}, ["stages"]),
        (stored_experts.OP, mixture | {"inter_dim": 128, "dtype": "e4m3fn"}, ["stages"]),
    ]:
        shape = op.spec.shape(family | setting() | {"tokens": 5})
        for variant in ("sglang", *ours):
            for edge_cases in (False, True):
                run = functools.partial(op.runs[variant], op.spec.variants[variant].complete({}, CPU).config)
                with gpu_paths() if op in (fp8_linear.OP, stored_experts.OP) else contextlib.nullcontext():
                    assert Case(op, shape, "cpu", 0, edge_cases).check(run).problem is None, (op.name, family, variant)
    with gpu_paths(), pytest.raises(KernelpickError, match="the SGLang here has kernel=triton"):
        Case(
            fp8_linear.OP,
            fp8_linear.OP.spec.shape(setting() | {"tokens": 1, "n": 200, "k": 256, "kernel": "deepgemm"}),
            "cpu",
            0,
        )
    with pytest.raises(KernelpickError, match="this SGLang has aiter=false"):
        Case(op, {**shape, "aiter": True}, "cpu", 0)
