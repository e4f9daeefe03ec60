"""Sharing out families, cores and GPUs, on simulated devices."""

import contextlib
import threading
from concurrent.futures import wait
from dataclasses import replace

import pytest

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.core.hardware.target import CPU
from kernelpick.core.hardware.visibility import CUDA, HIP, ROCR, pinned_by_ray
from kernelpick.core.values import Candidate, Values
from kernelpick.store import Store
from kernelpick.tuner import Campaign, Workload
from kernelpick.tuner.campaign.plan import plan_families
from kernelpick.tuner.executors import compilers, local
from kernelpick.tuner.executors.builder import Builder
from kernelpick.tuner.executors.cluster import seats
from kernelpick.tuner.executors.opening import open_fleet
from kernelpick.tuner.executors.process import OutOfTime, WorkerLost
from kernelpick.tuner.promotion.report import family_result
from kernelpick.tuner.scheduler.turn import tune_family
from kernelpick.tuner.workflows.tuning import run_campaign
from tests.cli.test_tune import wait_for
from tests.support.harness import stored_trials
from tests.support.simulated import Device, fleet_of, staircase, tiled_op


def campaign_of(*widths, **settings):
    return Campaign(workloads=[Workload(op="tiled", shape={"width": w}, tokens=[64]) for w in widths], **settings)


def run(db, campaign, fleet, **options):
    with Store(db) as store:
        return run_campaign(campaign, fleet, store, **options)


def dying(after, **options):
    def latency_us(config, shape):
        if len(device.trials) > after:
            raise WorkerLost("unplugged")
        return staircase(config, shape)

    device = Device(tiled_op(), latency_us, **options)
    return device


def test_each_target_and_toolchain_tunes_the_whole_campaign_on_its_own_devices(db):
    amd = [Device(tiled_op(), lambda c, s: 1 if c["tile"] == 32 else 2) for _ in range(2)]
    older = Device(tiled_op(), lambda c, s: 1 if c["tile"] == 128 else 2, triton="3.5.0")
    nvidia = Device(tiled_op(), lambda c, s: 1 if c["tile"] == 64 else 2, target="h100")
    for device, memory_bytes in zip(amd, (9, 7), strict=True):
        device.machine = replace(device.machine, memory_bytes=memory_bytes)
    fleet = fleet_of(amd[0], nvidia, amd[1], older)
    assert [machine.memory_bytes for machine in fleet.machines] == [7, 0, 0]
    report = run(db, campaign_of(32, 64), fleet)
    assert (report.target, report.toolchain) == ("mi355x, h100", {"triton": "3.6.0, 3.5.0"})
    found = [(family.target, family.sizes[0].config["tile"]) for family in report.families]
    assert found == [("mi355x", 32)] * 2 + [("h100", 64)] * 2 + [("mi355x", 128)] * 2
    assert all(device.trials for device in amd)

    def only_nvidia(machine):
        return plan_families(campaign_of(16), machine.ops, machine.target) if machine.target.name == "h100" else []

    again = run(db, campaign_of(16), fleet, plans_for=only_nvidia)
    assert (again.target, len(again.families)) == ("h100", 1)


def test_the_most_at_stake_start_first_side_by_side_and_share_the_wall_time(db):
    slots, both = {}, threading.Barrier(2, timeout=30)

    def note(bench, campaign, store, slot):
        slots[bench.plan.family["width"]] = slot.length_s
        both.wait()
        return family_result(bench, {}, [])

    run(
        db, campaign_of(10, 40, 20, 30, budget=1000), fleet_of(Device(tiled_op()), Device(tiled_op())), tune_family=note
    )
    assert set(list(slots)[:2]) == {40, 30}
    # Of two devices' 2,000 s, half is split evenly and half by stake.
    assert (slots[40], slots[30]) == pytest.approx((650, 550), rel=0.05)
    assert not stored_trials(db, "tiled")  # Timed on a device that may not be the family's own.


def test_a_lost_workers_family_moves_on_and_repeats_only_the_trial_under_way(db, caplog):
    first, second, bystander = dying(after=2), Device(tiled_op()), Device(tiled_op(), target="h100")
    fleet = fleet_of(first, bystander, second)
    family = run(db, campaign_of(64), fleet).families[0]
    assert (family.sizes[0].config, family.failures, family.trials) == ({"tile": 64}, {}, 4)
    assert set(first.trials) & set(second.trials) == {first.trials[-1]}
    assert "going on without device 0: unplugged" in caplog.text
    assert len(fleet.workers) == 2


def test_with_no_worker_left_other_targets_finish_and_nothing_is_lost(db):
    with pytest.raises(WorkerLost, match=r"no worker is left for mi355x .* unplugged.* the same command resumes"):
        run(db, campaign_of(64), fleet_of(dying(after=2), Device(tiled_op(), target="h100")))
    report = run(db, campaign_of(64), fleet_of(Device(tiled_op()), Device(tiled_op(), target="h100")))
    assert [family.trials for family in report.families] == [2, 0]


def test_an_error_on_one_device_stops_the_others_and_the_fleet_serves_again(db):
    fleet = fleet_of(Device(tiled_op()), Device(tiled_op()))

    def one_fails(bench, *arguments):
        if bench.plan.family["width"] == 32:
            raise KernelpickError("the disk is full")
        assert fleet.halted.wait(30)
        return tune_family(bench, *arguments)

    with pytest.raises(KernelpickError, match="the disk is full"):
        run(db, campaign_of(64, 32), fleet, tune_family=one_fails)
    assert len(stored_trials(db, "tiled")) <= 1
    assert not run(db, campaign_of(64, 32), fleet).problems


def test_a_worker_with_other_source_is_refused():
    with pytest.raises(KernelpickError, match="device 1 and device 0 have different source for tiled"):
        fleet_of(Device(tiled_op("v1")), Device(tiled_op("v2"), target="h100"))


def test_a_device_without_graphs_is_not_mixed_with_those_that_have_them():
    events, graphs = Device(tiled_op()), Device(tiled_op())
    events.machine = replace(events.machine, timing="events")
    assert [worker.runner for worker in fleet_of(events, graphs).workers] == [graphs]


def test_compilers_are_shared_fairly_and_a_cancel_spares_the_other_builder(monkeypatch):
    started, finish = [], threading.Semaphore(0)

    def call(child, job, timeout_s, cancelled):
        started.append(job.shapes)
        while not finish.acquire(timeout=0.005):
            if cancelled():
                raise OutOfTime
        return "built"

    monkeypatch.setattr(compilers.Child, "call", call)
    pool, job = compilers.LocalCompilers((), CPU, 0, 4), (tiled_op(), Candidate("tiled", Values()))
    greedy, late = (Builder(pool, 4, 60) for _ in range(2))
    try:
        for _ in range(20):
            greedy.submit(*job, "greedy")
        wait_for(lambda: len(started) == 4)
        builds = [late.submit(*job, "late") for _ in range(4)]
        wait_for(lambda: len(pool._waiting) == 4)
        finish.release()
        wait_for(lambda: len(started) == 5)
        assert started[-1] == "late"
        greedy.cancel()
        finish.release(4)
        wait(builds, 30)
        assert [build.result(0) for build in builds] == ["built"] * 4
    finally:
        greedy.close()
        late.close()


def test_only_closing_stops_a_build_of_a_recorded_kernel_that_is_under_way(monkeypatch):
    def call(child, job, timeout_s, cancelled):
        wait_for(cancelled)
        raise OutOfTime

    monkeypatch.setattr(compilers.Child, "call", call)
    job = replace(tiled_op(), launch={"module": "engine"}), Candidate("tiled", Values()), ()
    with contextlib.closing(Builder(compilers.LocalCompilers((), CPU, 0, 1), 1, 60)) as builder:
        first, second = builder.submit(*job), builder.submit(*job)
        wait_for(first.running)
        builder.cancel()
        assert first.running() and second.cancelled()
    assert isinstance(first.exception(0), OutOfTime)


@pytest.mark.parametrize(
    ("devices", "expected"), [(None, ["4,5,6"]), ("all", ["4,5,6", "5", "6"]), (" 2, 0", ["6", "4"]), (1, ["5"])]
)
def test_each_chosen_gpu_gets_a_child_that_sees_it_first(devices, expected, monkeypatch):
    class Gpu(Device):
        def __init__(self, modules, use_gpu, environment, cancelled):
            super().__init__(tiled_op())
            self.machine = replace(self.machine, device_id=environment[CUDA] if environment else "4,5,6")
            self.gpu_count, self.close = lambda: 3, lambda: None

    monkeypatch.setattr(local, "LocalDevice", Gpu)
    monkeypatch.setenv(CUDA, "4,5,6")
    with open_fleet((), devices, None, 60) as fleet:
        assert [worker.runner.machine.device_id for worker in fleet.workers] == expected


@pytest.mark.parametrize(
    "devices", ["", "0,", "all,0", "-1", "0,00", "٣", ",".join(["cpu"] * 129)], ids=lambda d: d[:8]
)
def test_bad_devices_are_refused(devices):
    with pytest.raises(InputError, match="--devices"), open_fleet((), devices, None, 60):
        pass


@pytest.mark.parametrize(
    ("environment", "variable", "listed", "gpu", "is_hip", "expected"),
    [
        pytest.param({CUDA: "3"}, CUDA, None, "3", False, {CUDA: "3"}, id="nvidia"),
        pytest.param({CUDA: "5,7"}, CUDA, ["5", "7"], "7", False, {CUDA: "7"}, id="nvidia-noset"),
        pytest.param({CUDA: "GPU-b"}, CUDA, ["GPU-a", "GPU-b"], "GPU-b", False, {CUDA: "GPU-b"}, id="uuid"),
        pytest.param({}, HIP, None, "2", True, {HIP: "2", CUDA: "2"}, id="amd-noset"),
        pytest.param({HIP: "5", CUDA: "4,5"}, HIP, ["4", "5"], "5", True, {HIP: "5", CUDA: "5"}, id="amd-both"),
        pytest.param({HIP: "1", CUDA: "4,5"}, HIP, None, "1", True, {HIP: "5", CUDA: "5"}, id="amd-cuda-list"),
        pytest.param({HIP: "4,5", CUDA: "1"}, CUDA, None, "1", True, {HIP: "5", CUDA: "5"}, id="amd-undetected"),
        pytest.param(
            {ROCR: "6,7", HIP: "1"}, HIP, ["0", "1"], "1", True, {ROCR: "6,7", HIP: "1", CUDA: "1"}, id="rocr"
        ),
    ],
)
def test_an_actors_child_sees_the_gpu_that_ray_assigned(environment, variable, listed, gpu, is_hip, expected):
    assert pinned_by_ray(environment, variable, listed, gpu, is_hip) == expected


def test_a_gpu_that_ray_counted_but_the_node_hides_is_refused():
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES='4,5' leaves 2"):
        pinned_by_ray({HIP: "2", CUDA: "4,5"}, HIP, None, "2", True)


def test_one_actor_for_each_gpu_or_else_for_each_node():
    def node(name, alive=True, **resources):
        return {"NodeID": name, "NodeManagerAddress": name, "Alive": alive, "Resources": resources}

    head, gpus, dead = node("head", CPU=4), node("gpus", CPU=19, GPU=2), node("dead", False, GPU=8)
    assert [seat[1:] for seat in seats([head, gpus, dead], False)] == [("gpus", True, 8)] * 2
    assert [seat[1:] for seat in seats([head, gpus], True)] == [("head", False, 2), ("gpus", False, 17)]
    assert [seat[1:] for seat in seats([head, dead], False)] == [("head", False, 2)]
