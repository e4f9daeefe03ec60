"""The GPU path's decisions, on the CPU: what cold timing covers, and what happens when graphs do not work."""

import types

import pytest
import torch

from kernelpick.core.hardware.identity import DeviceProperties, last_level_cache_bytes
from kernelpick.core.values import Candidate, Values
from kernelpick.engines import launcher
from kernelpick.kernels import Tolerance
from kernelpick.kernels.authoring.source import source_of
from kernelpick.tuner import Campaign, Workload, tune
from kernelpick.tuner.child.failures import DeviceSpoiled
from kernelpick.tuner.child.jobs import FinalJob
from kernelpick.tuner.child.measurer import Measurer
from kernelpick.tuner.child.timing import Timer
from kernelpick.tuner.executors import runner
from tests.support.harness import PLANTED, stored_trials

MI300X = DeviceProperties("AMD Instinct MI300X", "gfx942:sramecc+:xnack-", 304, 196592 << 20, 4 << 20)
# Breaks the timer of any child that is asked for graphs, as a ROCm release with broken graphs would.
NO_GRAPHS = """
from kernelpick.tuner.child import measurer
from kernelpick.tuner.child import timing
from kernelpick.kernels.ops.gemm import OP

class EventTimer(timing.Timer):
    mode = "events"

def timer(self):
    if self._graphs:
        raise RuntimeError("HIP error: operation not permitted when stream is capturing")
    return EventTimer(1 << 20, 1 << 30)

measurer.Measurer._timer = property(timer)
"""


def test_on_an_mi300x_the_rotation_outruns_the_infinity_cache():
    timer, weight = (
        Timer(last_level_cache_bytes(MI300X), 192 << 30),
        torch.empty(896, 7168, dtype=torch.bfloat16, device="meta"),
    )
    calls = timer.cold_calls({"x": 1, "weight": weight}, ["weight"], weight.nbytes)
    assert timer.cover_bytes >= 2 * 256 << 20
    assert len({id(copy) for _, copy in calls}) * weight.nbytes >= timer.cover_bytes
    assert "1024 MiB" in timer.cache_policy


def test_when_graphs_fail_the_campaign_falls_back_and_records_it(db, tmp_path, caplog):
    (tmp_path / "no_graphs.py").write_text(NO_GRAPHS)
    campaign = Campaign(workloads=[Workload(op="gemm", shape={"n": 8, "k": 8}, tokens=[1])])
    assert tune(campaign, db, modules=[str(tmp_path / "no_graphs.py")], devices="cpu").timing == "events"
    assert {trial.timing for trial in stored_trials(db, "gemm")} == {"events"}
    assert "timing with events instead" in caplog.text


@pytest.mark.parametrize(("sticky", "status"), [(True, "fault"), (False, "error")])
def test_any_error_on_a_gpu_retires_the_process(sticky, status):
    failed = []

    def synchronize():
        if failed and sticky:
            raise RuntimeError("HIP error: unspecified launch failure")

    measurer = Measurer(lambda note: None, [PLANTED], False, True)
    measurer._device = "cuda"
    measurer._timer = types.SimpleNamespace(synchronize=synchronize, mode="graph", cache_policy="")
    blaming = measurer._blaming(measurer._ops["planted"], Candidate("honest", Values(cost=3)), Values(tokens=1))
    with pytest.raises(DeviceSpoiled) as spoiled, blaming:
        failed.append(True)
        raise RuntimeError("HIP error: invalid configuration argument")
    assert spoiled.value.args == (status, "RuntimeError: HIP error: invalid configuration argument")


def test_no_launch_of_a_final_starts_from_an_offset_that_has_advanced():
    found = []

    def advance(offset, *, splits=1):
        found.append(int(offset))
        offset += 100

    class UploadingTimer(Timer):
        def record(self, run, calls):
            replay = super().record(run, calls)
            replay()
            return replay

    shape, inputs = Values(tokens=1), lambda *_: {"offset": torch.tensor([5])}
    op = launcher({"splits": [2]}, shape=dict, inputs=inputs, examples=[shape])(advance)
    measurer = Measurer(lambda note: None, [], False, True)
    measurer._ops, measurer._timer = {op.name: op}, UploadingTimer(1 << 10, 1 << 30)
    job = FinalJob(op.name, shape, [Candidate("against_default", Values(splits=2))], 2)
    assert [trial.status for trial in measurer.run(job)] == ["ok"]
    assert set(found) == {5}


def test_the_child_is_replaced_after_many_candidates(db, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "CANDIDATES_PER_CHILD", 3)
    monkeypatch.setenv("PLANTED_LOG", str(tmp_path / "calls"))
    tune(
        Campaign(workloads=[Workload(op="planted", tokens=[1], variants=["honest"])]),
        db,
        modules=[PLANTED],
        devices="cpu",
    )
    assert len({line.split()[0] for line in (tmp_path / "calls").read_text().splitlines()}) > 1


def test_error_is_bounded_overall_as_well_as_at_the_worst_element():
    reference, tolerance = torch.full((100,), 1e-6, dtype=torch.float64), Tolerance(worst=0.1, rms=0.01)
    assert tolerance.compare(reference * 1.005, reference).problem is None
    assert Tolerance(0.1, 0.1).compare(torch.ones(4).to(torch.float8_e4m3fn), torch.ones(4)).problem is None
    assert "RMS error of 0.05" in tolerance.compare(reference * 1.05, reference).problem
    assert "not rounded" in Tolerance(1, 1, representable_in=torch.bfloat16).compare(reference, reference).problem


def test_the_source_hash_follows_helpers_and_constants_but_not_comments(tmp_path):
    def hashed(name, text):
        path, names = tmp_path / f"{name}.py", {"__name__": name}
        path.write_text(text)
        exec(compile(text, path, "exec"), names)
        return source_of(names["run"])[0]

    text = "SIZE = 1\nOTHER = 1\ndef helper():\n    return SIZE\ndef run():\n    helper()\n"
    original = hashed("a", text)
    assert (
        hashed("b", text.replace("OTHER = 1", "OTHER = 2").replace("    helper()", "    # Why.\n    helper()"))
        == original
    )
    assert hashed("c", text.replace("SIZE = 1", "SIZE = 2")) != original
    assert hashed("d", text.replace("return SIZE", "return -SIZE")) != original
