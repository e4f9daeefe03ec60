"""Which of a recording's kernels get the budget, on a simulated clock."""

import time
from collections import Counter
from dataclasses import replace

from kernelpick.core.spec.op import Param
from kernelpick.store import Store
from kernelpick.tuner import Campaign, Workload
from kernelpick.tuner.workflows.tuning import run_campaign
from tests.support.simulated import Device, fleet_of, recorded_op


def tune_on_a_clock(db, monkeypatch, latency_us, workloads, budget, start_s=0, **changes):
    """A candidate's trial takes a quarter of a second. Gives the families in the order of their turns, and the time."""
    op = recorded_op("against_stock")
    wide = replace(op.variants["against_stock"], params={"tile": Param(list(range(1, 400)))})
    device = Device(op := replace(op, variants=op.variants | {"against_stock": wide}, **changes), latency_us)
    device.machine.ops["other"] = replace(op, name="other")
    trial, widths = device.trial, []
    device.trial = lambda job, end: widths.extend([job.shape["width"]] * bool(job.candidate.config)) or trial(job, end)
    monkeypatch.setattr(time, "monotonic", lambda: 0.25 * len(widths) + start_s * bool(widths))
    campaign = Campaign(workloads=workloads, budget=budget, sampler="grid", patience=1000, warm_start=False)
    with Store(db) as store:
        run_campaign(campaign, fleet_of(device), store)
    return Counter(widths), time.monotonic()


def family(width, op="tiled", weight=1):
    return Workload(op=op, tokens=[32], shape={"width": width}, weight=[weight])


def first_keeps_gaining(config, shape):
    return 100 * 0.9 ** (config.get("tile", 0) // 20 if shape["width"] == 1 else 0)


def test_only_a_search_that_keeps_gaining_goes_far_beyond_its_share(db, monkeypatch):
    trials, elapsed_s = tune_on_a_clock(db, monkeypatch, first_keeps_gaining, list(map(family, range(1, 13))), 100)
    assert trials.pop(1) > 100 and max(trials.values()) < 40 and elapsed_s < 105


def test_an_op_that_is_not_recorded_keeps_to_its_share(db, monkeypatch):
    families = list(map(family, range(1, 13)))
    trials, _ = tune_on_a_clock(db, monkeypatch, first_keeps_gaining, families, 100, launch=None)
    assert len(trials) == 12 and trials[1] < 25


def test_a_search_whose_compilers_start_late_still_measures_some(db, monkeypatch):
    trials, _ = tune_on_a_clock(db, monkeypatch, lambda *_: 100, list(map(family, range(1, 31))), 150, start_s=20)
    assert trials[1] >= 30


def test_a_kernel_that_gained_nothing_gives_way_to_one_with_less_at_stake(db, monkeypatch):
    workloads = [*(family(width, weight=4) for width in range(1, 21)), family(99, "other")]
    trials, _ = tune_on_a_clock(db, monkeypatch, lambda *_: 100, workloads, 60)
    assert list(trials)[:3] == [1, 2, 99]  # The second began to compile before the first had its result.


def test_a_search_that_went_beyond_its_share_still_has_time_for_the_finals_of_every_size(db, monkeypatch):
    def slow(config, shape):  # A quick kernel's finals are held whatever the time.
        return 1000 * first_keeps_gaining(config, shape)

    first = Workload(op="tiled", tokens=[32, 64, 128], shape={"width": 1})
    trials, _ = tune_on_a_clock(db, monkeypatch, slow, [first, *map(family, range(2, 7))], 60)
    with Store(db) as store:
        (promotion,) = (p for p in store.live_snapshot().promotions if p.subject.family.get("width") == 1)
    assert trials[1] > 60 and [size for w in promotion.winners for size in w.latency_us] == [32, 64, 128]
