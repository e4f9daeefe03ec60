"""`compare` and `accelerate`, around an engine whose times and faults are known."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.resolver import Resolver
from kernelpick.store import Store
from tests.support import toy, toy_engine
from tests.support.harness import ROOT, is_running, python_path, server, stored_trials
from tests.support.in_process import run
from tests.support.mock_server import eventually


def start(command, *arguments, env=None, **options):
    words = [command, "model", "--engine", toy_engine.NAME, "--requests", "1,4", *map(str, arguments)]
    words += [f"--engine-arg={name}={value}" for name, value in options.items()]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", toy_engine.NAME, *words],
        env=os.environ | {"PYTHONPATH": python_path(ROOT)} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == status, out + errors
    assert "Traceback" not in errors
    return out, errors


def test_compare_reports_steps_without_their_prefill_and_keeps_stock_stock(tmp_path):
    source = tmp_path / "winners.json"
    source.write_text(shipped().to_json())
    env = {"KERNELPICK_APPLY": "linear", "KERNELPICK_SOURCE": str(source)}
    result = json.loads(finish(start("compare", "--json", env=env, speedup=1.25))[0])
    assert not Path(os.environ["KERNELPICK_DB"]).exists()
    assert [(c["name"], c["stock_ms"], c["tuned_ms"], c["speedup"], c["outcome"]) for c in result["cases"]] == [
        ("decode 1", 1, 0.8, 1.25, "faster"),
        ("decode 4", 4, 3.2, 1.25, "faster"),
        ("decode 1 at 8192", 1, 0.8, 1.25, "faster"),
        ("prefill 8192", 500, 500, 1, "same"),
    ]
    assert result["sides"]["stock"]["switches"] == {"APPLY": None, "SOURCE": None}
    assert result["sides"]["tuned"]["switches"] == {"APPLY": "linear", "SOURCE": str(source)}
    assert result["agreement"]["stock_own"] == 0  # Decode and prefill scored the very same tokens.
    text = Path(result["logs"], "comparison.md").read_text()
    assert "| decode 4         |   4.00 ± 0.00 |   3.20 ± 0.00 | 1.25x ± 0.06 | ##########" in text
    assert "Decode 1 waits on the host: the GPU works for 0.75 of stock's 1.00 ms." in text
    assert "Taken: 3 x linear `n=8`, at 1 to 4 tokens." in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speedup": 0.8}, "decode 1 is slower: 0.80x"),
        ({"error": 0.5}, "error: the log-probabilities disagree in decode 4\n"),
        ({"error": "NaN"}, "error: the log-probabilities disagree in decode 4\n"),
        ({"long_error": 0.5}, "error: the log-probabilities disagree in long prompt\n"),
        ({"fault": "start"}, "the tuned engine failed while starting: torch.OutOfMemoryError: 3 GiB are missing. Its"),
    ],
)
def test_compare_fails_and_says_why(options, message):
    assert message in finish(start("compare", **options), status=1)[1]


def test_a_result_is_stored_through_a_server_without_secrets_and_travels_in_a_bundle(db, tmp_path):
    digest, token = toy.record(db, toy.promotion("mi355x", toy.winner(1, 8))), {"KERNELPICK_WRITE_TOKEN": "writes"}
    with server(db, **token) as url:
        process = start("compare", "--json", "--server", url, env=token, speedup=1.25, hf_token="s3cret")
        result = json.loads(finish(process)[0])
    assert Snapshot.from_file(Path(result["sides"]["tuned"]["switches"]["SOURCE"])).digest == digest
    run("export", "--format", "bundle", "-o", tmp_path / "bundle.json", "--db", db)
    for _ in range(2):
        run("import", tmp_path / "bundle.json", "--db", tmp_path / "other.db")
    with Store(tmp_path / "other.db") as store:
        (stored,) = store.comparisons()
    assert (stored.verdict, stored.decode_speedup) == ("faster", 1.25)
    assert stored.series == ("model", "abacus", f"{toy_engine.NAME} 1", "stable", "hf_token=***", "speedup=1.25")
    assert stored.content["taken"] == [{"kind": "linear", "what": "n=8", "layers": 3, "note": "1 to 4"}]
    assert [case["tuned_ms"] for case in stored.content["cases"]] == [case["tuned_ms"] for case in result["cases"]]


def test_an_engine_that_dies_in_the_profiler_keeps_its_times():
    out, errors = finish(start("compare", "--json", speedup=2, fault="profile"))
    assert json.loads(out)["decode_speedup"] == 2
    assert "the times are whole, but the tuned engine failed while profiling decode 1" in errors


def test_versus_compares_two_stock_engines():
    result = json.loads(finish(start("compare", "--json", "--versus", "speedup=2"))[0])
    assert result["sides"]["tuned"]["switches"] == {"APPLY": None, "SOURCE": None}
    assert result["versus"] == {"speedup": 2}


def test_compare_needs_no_input():
    command = [sys.executable, "-P", "-m", toy_engine.NAME, "compare", "model", "--engine", toy_engine.NAME]
    environment = os.environ | {"PYTHONPATH": python_path(ROOT)}
    done = subprocess.run(["sh", "-c", '"$@" <&-', "sh", *command], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "decode 1" in done.stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_compare_stops_the_engines_workers(tmp_path, number):
    file = tmp_path / "pids"
    process = start("compare", hang=file)
    while not (file.exists() and file.read_text()):
        assert process.poll() is None
        time.sleep(0.05)
    pids = json.loads(file.read_text())
    process.send_signal(number)
    if number == signal.SIGTERM:
        assert "interrupted" in finish(process, status=1)[1]
    else:
        finish(process, status=-number)
        eventually(lambda: not any(map(is_running, pids)), 20)
    assert not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["m", "--engine", "vlm"], "Did you mean 'vllm'?"),
        (["m", "--engine", "vllm", "--layers", "2"], "--layers needs --random-weights"),
        (["m", "--engine", "vllm", "--requests", "1,0"], "--requests is '1,0'"),
        (["m", "--engine", "vllm", "--engine-arg", "compilation_config={mode: 0}"], "'compilation_config' is not JSON"),
        (["m", "--engine", "vllm", "--versus", "a=1", "--store"], "takes no --source, --store"),
        (["./nowhere", "--engine", "vllm"], "cannot read './nowhere'"),
        ([ROOT / "configs/devices.json", "--engine", "vllm"], "add --random-weights"),
    ],
)
def test_bad_input_is_refused_before_any_start(arguments, message):
    assert message in run("compare", *arguments, status=2).stderr


def test_a_bad_source_or_output_is_refused_before_any_start(tmp_path):
    for command, option in (("compare", "--source"), ("accelerate", "-o")):
        errors = finish(start(command, option, tmp_path / "no" / "winners.json"), status=2)[1]
        assert "winners.json" in errors and "starting" not in errors


def test_accelerate_tunes_the_engines_layers_and_resumes(tmp_path, db):
    output = tmp_path / "my winners.json"
    arguments = "-o", output, "--db", db, "--devices", "cpu", "--budget", "1m"
    canary = {"KERNELPICK_CHANNEL": "canary"}
    result = json.loads(finish(start("accelerate", *arguments, "--json", env=canary, speedup=1.5))[0])
    with Store(db) as store:
        assert store.channels() == {"stable": shipped().digest, "canary": Snapshot.from_file(output).digest}
        assert [(each.channel, each.decode_speedup) for each in store.comparisons()] == [("canary", 1.5)]
    assert result["serve"] == f"KERNELPICK_APPLY=all KERNELPICK_SOURCE='{output}' toy"
    choice = Resolver(output).resolve("clamped_swiglu", target="cpu", tokens=4, **toy_engine.WORKLOAD["shape"])
    assert (choice.match, choice.evidence) == ("exact", "measured")
    assert stored_trials(db, "clamped_swiglu")

    out = finish(start("accelerate", *arguments, "--logs", tmp_path, "--channel", "canary"))[0]
    assert out.endswith(
        "There is nothing to gain: no case is faster beyond its noise. Serve the model as you do now.\n"
    )
    assert [family["trials"] for family in json.loads((tmp_path / "tuning.json").read_text())["families"]] == [0]


def test_accelerate_stops_after_one_start_if_no_layer_can_be_taken(tmp_path):
    out, errors = finish(start("accelerate", "-o", tmp_path / "winners.json", workloads="[]"))
    assert out == "There is nothing to gain: kernelpick can take no layer of this model (LoRA is on).\n"
    assert errors.count("starting the") == 1


def test_accelerate_records_and_tunes_the_engines_triton_kernels(tmp_path):
    arguments = "-o", tmp_path / "winners.json", "--logs", tmp_path, "--budget", "3s"
    env = {"TRITON_INTERPRET": "1", "KERNELPICK_APPLY": "kernels", "TOY_KERNEL": "1"}
    finish(start("accelerate", *arguments, env=env))
    (family,) = json.loads((tmp_path / "tuning.json").read_text())["families"]
    assert (family["op"].rpartition(".")[0], family["checked_against"]) == ("tests.double", "stock")
    assert family["trials"] > 0
