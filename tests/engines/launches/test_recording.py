"""What a recording holds and withholds, and how a damaged one is refused."""

import importlib
import json
import os
import random
import sys
import zlib

import pytest
import torch

from kernelpick.core.errors import InputError, LeftAloneError
from kernelpick.engines.launches import limits
from kernelpick.engines.launches.capture import Capture
from kernelpick.engines.launches.contents import contents_of
from kernelpick.engines.launches.reading import Recording
from kernelpick.engines.launches.workloads import thinned
from tests.support import in_process
from tests.support.harness import ROOT, run, run_json, stored_trials
from tests.support.recorded import record, surveyed

PROGRAM = """
import multiprocessing, os, signal, subprocess, sys
import launching

def killed():
    launching.run_scale(64, 64, 64)
    os.kill(os.getpid(), signal.SIGKILL)

launching.run_scale(33)
fork = multiprocessing.get_context("fork").Process(target=killed)
fork.start()
fork.join()
subprocess.run([sys.executable, launching.__file__, "scale", "negate", "pick"], check=True)
print("this is no JSON")
sys.exit(int(os.environ["THEIR_STATUS"]))
"""


def test_a_program_is_recorded_with_its_children_and_keeps_its_status_and_its_own_start_up(tmp_path, folder):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['THEIR_STATUS'] = '7'")
    path = os.pathsep.join(map(str, [tmp_path, ROOT / "tests/support"]))
    command = "record", "--json", "-o", folder, "--", sys.executable, "-c", PROGRAM
    found = json.loads(run(*command, status=7, TRITON_INTERPRET="1", PYTHONPATH=path).stdout)
    assert [(k["name"], k["launches"], k["distinct"]) for k in found["kernels"]] == [
        ("launching.scale", 8, 2),
        ("launching.negate", 1, 1),  # Not what its autotuner tried.
        ("launching.pick", 1, 0),
    ]
    assert "--keep which" in found["kernels"][2]["left_alone"]
    assert [launch.count for launch in Recording(folder).kernels[0].distinct] == [6, 2]
    assert sorted(file.name for file in folder.iterdir()) == ["recording.json", "tensors"]


def test_a_program_that_is_killed_or_launches_nothing(folder):
    command = "record", "--json", "-o", folder, "--", "sh", "-c", "kill -TERM $$"
    done = run(*command, status=143)
    assert json.loads(done.stdout)["kernels"] == [] and "no Triton launch was recorded" in done.stderr
    assert "has no launch to tune" in in_process.run("tune", folder, status=2).stderr
    assert "is not empty" in in_process.run("record", "-o", folder, "--", "true", status=2).stderr
    assert "'no-such'" in in_process.run("record", "-o", folder / "x", "--", "no-such", status=2).stderr


def test_indices_are_kept_and_token_ids_and_weights_are_not(program, folder):
    record(folder, lambda: program.run_embed(cache_rows=2**26))  # 4 GiB that are never touched.
    recording = Recording(folder)
    (launch,) = recording.kernels[0].distinct
    kept = {name: recording.contents(view) for name, view in launch.views if view.blob}
    assert kept == {"slots": torch.tensor([5, 41, 9]).numpy().tobytes()}
    assert (launch.arguments["token_ids"].spread, max(launch.buffers)) == (None, 2**32)
    assert launch.arguments["table"].spread[1] == pytest.approx(1, abs=0.05)
    assert sum(file.stat().st_size for file in folder.rglob("*.*")) < 2000

    record(asked := folder.with_name("asked"), program.run_embed, program.run_pick, keep=["token_ids", "which"])
    views = [(name, view) for kernel in Recording(asked).kernels for name, view in kernel.distinct[0].views]
    assert [name for name, view in views if view.blob] == ["token_ids", "slots", "which"]


@pytest.mark.parametrize(
    ("names", "is_kept"),
    [
        ("block_tables_ptr seq_lens_ptr cu_seqlens sorted_token_ids_ptr Req_to_tokens B_Loc slot_mapping", True),
        ("num_accepted_tokens_ptr token_chunk_offset_ptr expert_ids_ptr ssm_state_indices", True),
        ("input_ids_ptr token_ids prompt_token_ids_ptr labels Y_ptr draft_tokens topk_token_ids all_token_ids", False),
    ],
)
def test_engines_names_for_integers(names, is_kept):
    for name in names.split():
        assert contents_of(name, torch.tensor([31337]), (), lambda _: "x") == ({"blob": "x"} if is_kept else {}), name


@pytest.mark.parametrize(
    ("kernel", "names"),
    [
        ("vllm.v1.worker.gpu.sample.logprob._topk_log_softmax_kernel", "topk_ids_ptr topk_indices_ptr"),
        ("vllm.v1.worker.gpu.sample.gumbel._gumbel_sample_kernel", "local_argmax_ptr"),
        ("vllm.v1.worker.gpu.input_batch._post_update_kernel", "output_bin_counts_ptr"),
        ("vllm.v1.worker.gpu.structured_outputs._apply_grammar_bitmask_kernel", "bitmask_ptr"),
        ("model.embedding_forward_kernel", "indices_ptr"),
    ],
)
def test_token_ids_that_are_named_like_an_index(kernel, names):
    for name in (*names.split(), "seq_lens_ptr"):
        assert bool(contents_of(name, torch.tensor([31337]), (), lambda _: "x", kernel)) == (name == "seq_lens_ptr")
    assert contents_of("topk_ids_ptr", torch.tensor([3]), (), lambda _: "x", "vllm.fused_moe.pack") == {"blob": "x"}


def test_packed_weights_are_not_kept_and_an_oversized_index_is_refused():
    packed = torch.randint(-(2**31), 2**31, (64,), dtype=torch.int32)
    assert contents_of("qweight", packed, (), None).keys() == {"spread"}
    with pytest.raises(LeftAloneError, match="over 64 MiB"):
        contents_of("indices", torch.empty(2**23 + 1, dtype=torch.int64), (), None)


def test_later_contents_replace_a_warm_ups_and_a_counter_does_not_fill_the_recording(program, folder):
    def launch(offset):
        program.advance[(1,)](program.numbers(offset), program.random(32), program.random(16), BLOCK=16)

    def with_steps():
        for step in range(20):
            program.scale[(1,)](program.random(16), program.random(16), 16, step, 16)

    record(folder, lambda: launch(0), lambda: launch(9), with_steps)
    recording = Recording(folder)
    scale, advance = recording.kernels
    assert (scale.launches, len(scale.distinct), sum(each.count for each in scale.distinct)) == (20, 8, 20)
    assert recording.contents(advance.distinct[0].arguments["offsets"]) == torch.tensor([9]).numpy().tobytes()
    assert len(list((folder / "tensors").iterdir())) == 1


def test_what_cannot_be_recorded_still_runs_and_says_why(program, folder, monkeypatch):
    def local():
        out = program.random(16)
        program.triton.jit(program.clear.fn)[(1,)](out, BLOCK=16)
        assert not out.any()

    def in_a_capture():
        monkeypatch.setattr(Capture, "can_read", False)
        program.run_scale(16)

    reasons = {
        kernel["name"]: kernel["left_alone"] for kernel in record(folder, program.run_follow, local, in_a_capture)
    }
    assert "addresses" in reasons["launching.follow"]
    assert "no name at the top level" in reasons["launching.clear"]
    assert "inside a graph's capture" in reasons["launching.scale"]


def edited(folder, change):
    document = json.loads((folder / "recording.json").read_text())
    change(document, document["kernels"][0]["distinct"][0])
    (folder / "recording.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, _: d.update(format=2), "has format 2; upgrade"),
        (lambda _, launch: launch["buffers"].__setitem__(2, 64), "'table' does not lie inside its buffer"),
        (lambda _, launch: launch["buffers"].__setitem__(2, 2**50), "buffers[2]: Input should be less"),
        (lambda _, launch: launch["arguments"]["slots"].update(blob="../recording.json"), "blob: String should match"),
        (lambda _, launch: launch["arguments"]["slots"].update(dtype="load"), "dtype: String should match"),
        (lambda d, _: d["kernels"][0].update(module="/tmp/x.py"), "module: String should match"),
    ],
)
def test_a_damaged_manifest_is_refused_before_anything_starts(program, folder, change, message):
    record(folder, program.run_embed)
    edited(folder, change)
    assert message in in_process.run("tune", folder, "--module", program.__file__, status=2).stderr


def test_files_that_are_cut_short_nested_oversized_or_missing(program, folder):
    record(folder, program.run_embed)
    recording, manifest = Recording(folder), folder / "recording.json"
    view = recording.kernels[0].distinct[0].arguments["slots"]
    blob = folder / "tensors" / view.blob
    for content in (b"", zlib.compress(bytes(24)), zlib.compress(bytes(2**26))):
        blob.write_bytes(content)
        with pytest.raises(InputError, match="is damaged"):
            recording.contents(view)
    blob.unlink()
    with pytest.raises(InputError, match="is missing"):
        recording.contents(view)
    for text in (manifest.read_text()[:-20], "[" * 10**5):
        manifest.write_text(text)
        with pytest.raises(InputError, match="is damaged: Invalid JSON"):
            Recording(folder)
    os.truncate(manifest, limits.MAX_MANIFEST_BYTES + 1)
    with pytest.raises(InputError, match="over 128 MiB"):
        Recording(folder)


def test_any_one_value_changed_is_refused_or_read(program, folder):
    record(folder, program.run_embed, program.run_negate)
    text, draw, refused = (folder / "recording.json").read_text(), random.Random(0), 0
    for _ in range(150):
        node = document = json.loads(text)
        while True:
            key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or not node[key] or draw.random() < 0.1:
                break
            node = node[key] if key != "format" else node
        node[key] = draw.choice([None, -1, 0, 3, 2**70, "", "x", [], {}, {"kind": "float", "name": "x"}, True, 1.5])
        (folder / "recording.json").write_text(json.dumps(document))
        try:
            found = surveyed(folder, program.__file__)
            assert len(found.kernels) + len(found.notes) == len(document["kernels"])
        except InputError:
            refused += 1
    assert 50 < refused < 150


def test_only_what_a_module_names_is_imported(program, folder, tmp_path):
    record(folder, program.run_embed)
    (tmp_path / "elsewhere.py").write_text("raise SystemExit('imported')")
    edited(folder, lambda d, _: d["kernels"][0].update(module="elsewhere"))
    assert "add --module elsewhere" in surveyed(folder, program.__file__).notes["launching.embed"]


def test_thinning_keeps_the_ends_an_odd_size_and_the_count():
    draw = random.Random(0)
    for _ in range(50):
        counts = {2 * draw.randrange(1, 5000): draw.randrange(1, 99) for _ in range(40)} | {777: 1}
        kept = thinned(counts)
        assert len(kept) == 12 and {min(counts), max(counts), 777} <= kept.keys()
        assert sum(kept.values()) == sum(counts.values())


def test_the_three_commands_as_a_rehearsal(program, folder, db):
    record(folder, lambda: program.run_scale(33, 64), *[program.run_clear] * 3)  # More launches, and less work.
    arguments = folder, "--module", program.__file__, "--db", db
    scale, clear = in_process.run_json("tune", *arguments, "--budget", "20s", TRITON_INTERPRET="1")["families"]
    assert (scale["checked_against"], scale["baseline"], scale["failures"]) == ("stock", "stock", {})
    assert [(size["tokens"], size["outcome"][:9]) for size in scale["sizes"]] == [(33, "rehearsed"), (64, "rehearsed")]
    assert clear["sizes"][0]["outcome"].startswith("left alone: the stock launch writes only zeros")

    screen = "screen", *arguments, "--target", "gfx950", "--limit", "2"
    rows = in_process.run_json(*screen, TRITON_INTERPRET="0")["candidates"]
    assert [(row["variant"], row["status"], row["vgprs"] > 0) for row in rows[:2]] == [
        ("stock", "ok", True),
        ("against_stock", "ok", True),
    ]
    assert {"waves_per_eu", "matrix_instr_nonkdim"} < rows[1]["config"].keys()


@pytest.mark.gpu
def test_kernels_that_advance_accumulate_or_alias_are_tuned_on_a_gpu(folder, db):
    program, names = ROOT / "tests/support/launching.py", ["accumulate", "add", "advance", "negate"]
    run("record", "-o", folder, "--", sys.executable, program, *names)
    families = run_json("tune", folder, "--module", program, "--db", db, "--budget", "40s")["families"]
    assert sorted(family["op"].split(".")[1] for family in families) == names
    for family in families:
        assert set(family["failures"]) <= {"duplicate", "refused"}
        passed = {trial.candidate for trial in stored_trials(db, family["op"]) if trial.status == "ok"}
        assert len(passed) > 1


ASKING = """
import torch, triton, triton.language as tl
try:
    backend = triton.runtime.driver.active.get_current_target().backend
except RuntimeError:
    backend = None
assert backend != "cuda" or (torch.cuda.get_device_capability()[0] == 9 and torch.cuda.get_device_name(0))
assert backend != "hip" or torch.cuda.get_device_properties(0)

@triton.jit
def copy(x, out):
    tl.store(out, tl.load(x))
"""


@pytest.mark.thorough
@pytest.mark.skipif(torch.cuda.is_available(), reason="the module finds a device to ask")
def test_screening_a_kernel_whose_module_asks_the_device_as_it_loads(program, folder, db, tmp_path):
    (tmp_path / "asking").mkdir()
    (tmp_path / "asking" / "__init__.py").touch()
    (tmp_path / "asking" / "kernel.py").write_text(ASKING)
    sys.path.append(str(tmp_path))
    copy = importlib.import_module("asking.kernel").copy
    record(folder, lambda: copy[(1,)](program.random(1), program.random(1)))
    arguments = "screen", folder, "--module", "asking", "--db", db, "--limit", "1", "--target"
    variables = {"TRITON_INTERPRET": "0", "PYTHONPATH": str(tmp_path)}
    assert [row["status"] for row in run_json(*arguments, "h100", **variables)["candidates"]] == ["ok"]
    assert "cannot be imported for gfx950" in run(*arguments, "gfx950", status=2, **variables).stderr
