"""What `compare` and `accelerate` do with SGLang."""

import json
import multiprocessing
import os
import signal
from unittest import mock

import pytest
import torch

from kernelpick.engines.comparison import measuring, running, verdict
from kernelpick.engines.comparison.job import Measurement
from kernelpick.engines.sglang.driver.profile import StepProfile
from kernelpick.engines.sglang.ops import fp8_linear, stored_experts
from tests.engines.test_sglang import engine_on, gpt_oss, plugged_in, randomly_filled, run_checks
from tests.engines.test_vllm_layers import counts
from tests.support import real_sglang, real_vllm
from tests.support.harness import shared
from tests.support.vllm_winners import snapshot_for


@pytest.mark.thorough
@pytest.mark.parametrize("release", real_sglang.RELEASES)
def test_every_measurement_in_real_sglang(release, tmp_path):
    failures = real_sglang.call(release, run_checks, tmp_path, __name__, timeout_s=900)
    assert not failures, "\n".join(failures)


@pytest.mark.thorough
def test_accelerate_from_the_command_line(tmp_path):
    """The schedulers are spawned, and find the plugin by its entry point."""
    options = [f"--engine-arg={name}={value}" for name, value in real_sglang.ON_CPU.items()]
    done = real_vllm.run(
        real_sglang.RELEASES[1], "-m", "kernelpick.cli", "accelerate", gpt_oss(tmp_path), "--engine=sglang",
        "--random-weights", "--layers=1", "--requests=8", "--context=64", "--budget=20s", *options,
        f"--output={tmp_path}/winners.json", f"--db={tmp_path}/results.db", f"--logs={tmp_path}",
        env=real_sglang.environment(real_sglang.RELEASES[1]), timeout_s=900,
    )  # fmt: skip
    assert (tmp_path / "comparison.json").exists(), done.stdout
    result = json.loads((tmp_path / "comparison.json").read_text())
    assert result["snapshot"] == json.loads((tmp_path / "winners.json").read_text())["digest"]
    assert counts(result["taken"] + result["left"])["linear"] == 2
    assert [path["agrees"] for path in result["agreement"]["paths"]] == [True, True]


@pytest.mark.thorough
@pytest.mark.parametrize("release", real_sglang.RELEASES)
def test_real_fp8_models_get_random_weights(release, tmp_path):
    found = real_sglang.call(release, fill_models, tmp_path, sorted(shared("fp8-models").glob("*.json")), timeout_s=600)
    assert [ops & {fp8_linear.OP.name, stored_experts.OP.name} for ops in found] == [
        {fp8_linear.OP.name},
        {fp8_linear.OP.name, stored_experts.OP.name},
    ]


def fill_models(folder, configs):
    """One layer of each kind, with a narrower MLP and fewer experts."""
    import plain_cpu

    from kernelpick.engines.sglang.census import census

    plain_cpu.prepare()
    found = []
    for path in configs:
        model, own = json.loads(path.read_text()), folder / path.stem
        text = model.get("text_config", model)
        text |= {"vocab_size": 384, "num_hidden_layers": 1, "intermediate_size": 1024}
        if "layer_types" in text:
            text |= {"num_hidden_layers": 2, "layer_types": text["layer_types"][2:4], "full_attention_interval": 2}
            text |= {"num_experts": 16, "linear_num_key_heads_cpu": 16, "linear_num_value_heads_cpu": 32}
            model["vision_config"]["depth"] = 1
        own.mkdir()
        (own / "config.json").write_text(json.dumps(model))
        with randomly_filled(own, disable_radix_cache=True, enable_multimodal=False) as (built, config):
            found.append({workload["op"] for workload in census(built, config)["workloads"]})
            for name, layer in built.named_modules():
                if hasattr(layer, "weight_scale_inv") and "visual" not in name:
                    x = torch.randn(1, layer.weight.shape[1]).bfloat16()
                    assert 0.7 < layer.quant_method.apply(layer, x).std() < 1.4, name
    return found


@pytest.mark.parametrize(("decodes", "wanted"), [(0, [1, 2]), (2, [3, 4])])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_profile_has_only_the_steps_that_it_is_divided_by(decodes, wanted, overlaps):
    profile = StepProfile("cpu", decodes)
    for step, is_decode in enumerate([False, False, *[True] * (decodes + overlaps)], 1):
        profile.before_step(is_decode)
        for _ in range(2**step):
            torch.ones(1).neg()
    assert [name for name, _, _ in profile.stop()].count("aten::neg") == sum(2**step for step in wanted)


def test_a_schedulers_failure_is_found_in_the_log(tmp_path):
    (tmp_path / "log").write_text(
        "[2026-01-01 00:00:00] Scheduler hit an exception: Traceback (most recent call last):\n"
        '  File "scheduler.py", line 1, in run\n    load()\ntorch.OutOfMemoryError: no room\n\n'
        "[2026-01-01 00:00:00] Received sigquit from a child process.\n"
    )
    assert running.logged_cause(tmp_path / "log") == "torch.OutOfMemoryError: no room"


@pytest.mark.thorough
@pytest.mark.parametrize("release", real_sglang.RELEASES)
def test_a_scheduler_that_dies_with_a_question_open_ends_the_engine(release, tmp_path):
    assert real_sglang.call(release, ends_after_a_fatal_question, tmp_path)


def ends_after_a_fatal_question(folder):
    import plain_cpu

    def ask():
        os.setsid()
        with engine_on(gpt_oss(folder)) as engine:
            engine.generate([[1, 2]], 1)  # From here on, only SGLang's event loop hears of a failure.
            asking.set()
            engine._ask("no such question")

    plain_cpu.prepare()
    plain_cpu.fork()
    asking, process = multiprocessing.Event(), multiprocessing.Process(target=ask)
    process.start()
    has_asked = asking.wait(180)
    process.join(60)
    if hangs := process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
    return has_asked and not hangs


def check_every_measurement(folder):
    with engine_on(gpt_oss(folder, num_local_experts=32, intermediate_size=64)) as engine:
        found = Measurement(engine.describe())
        with mock.patch.object(measuring, "REPEATS", 1):
            list(measuring.measure(engine, [8], found))
    assert list(found.times_ms) == ["decode 8", "decode 1 at 256", "prefill 256"]
    assert found.description["kv_cache_tokens"] == 4096 and found.profiles["decode 8"]["kernels"]
    assert found.description["serve"][4:6] == ["--chunked-prefill-size", "256"]
    assert 17 < found.experts["touched"]["8"] < 25  # Even routing would read 21 of the 32.


def check_two_ranks_agree_with_stock(folder):
    model = gpt_oss(folder, intermediate_size=128)
    with (
        mock.patch.object(measuring, "_SCORED_PROMPTS", 8),
        mock.patch.dict(os.environ, SGLANG_CPU_OMP_THREADS_BIND="0|0"),
    ):
        with engine_on(model, tp=2) as engine:
            stock, workloads = measuring.score(engine, [8]), engine.describe()["census"]["workloads"]
        with plugged_in(snapshot_for(workloads)), engine_on(model, tp=2) as engine:
            tuned, census = measuring.score(engine, [8]), engine.describe()["census"]
    assert counts(census["taken"]) == {"linear": 4, "router": 2, "experts": 2, "head": 1}
    assert [path.relative < 0.03 for path in verdict.agreement(stock, tuned).paths] == [True, True]
