"""Variants whose configs an engine lists, and peers that fail at one size, on a simulated device."""

import time
from dataclasses import replace

import pytest
import torch

from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.spec.op import Default, VariantSpec
from kernelpick.core.values import Candidate, Values
from kernelpick.kernels.authoring.building import building
from kernelpick.kernels.authoring.op import Op, Variant
from kernelpick.kernels.authoring.tolerance import Tolerance
from kernelpick.store import Store
from kernelpick.tuner.child.jobs import TrialJob
from kernelpick.tuner.executors.process import SetupError
from kernelpick.tuner.executors.runner import Runner
from kernelpick.tuner.search.listed import ListedSpace
from tests.support.harness import write_campaign
from tests.support.in_process import run_json
from tests.support.simulated import Device, staircase, tiled_op

NAMES = [f"gemm_t{tile}x64_split{split}" for tile in (16, 32, 64) for split in range(1, 31)]
BEST = "gemm_t32x64_split7"


class Engine(Device):
    """Its default takes 20 us, and its best row 10. Our own kernels take `ours` times their staircase."""

    def __init__(self, default_us=20, ours=1.0, wrong=(), unlisted=lambda name, tokens: False):
        def latency_us(config, shape):
            if "name" not in config:
                return ours * staircase(config, shape) if config else default_us
            return None if (config["name"], shape["tokens"]) in wrong else 10 + 2 * (config["name"] != BEST)

        spec = tiled_op()
        variants = {
            "rows": VariantSpec("rows", "v1", {}, needs="json", listed=True),
            "engine": VariantSpec("engine", "v1", {}, needs="json"),
        }
        spec = replace(spec, variants=spec.variants | variants, defaults=[Default("engine", {})], incumbent="engine")
        super().__init__(spec, latency_us)
        self.unlisted = unlisted

    def listed(self, op, variant, shape):
        return [Candidate(variant, Values(name=name)) for name in NAMES if not self.unlisted(name, shape["tokens"])]

    def prepare(self, job):
        pass


def sizes_of(report, name):
    ranges = (own for own in report.families[0].ranges if own["config"].get("name") == name)
    return {tokens for own in ranges for tokens in range(own["low"], own["high"] + 1)}


def test_the_whole_list_is_searched_and_its_winner_is_served_from_a_snapshot(db):
    device = Engine()
    assert sizes_of(device.tune(db, [4, 8]), BEST) == {4, 5, 6, 7, 8}
    assert {c.config["name"] for c, tokens in device.trials if c.variant == "rows" and tokens == 8} == set(NAMES)
    with Store(db) as store:
        assert Snapshot.from_json(store.compose().to_json(), "test").ops["tiled"].listed == ["rows"]
    assert run_json("resolve", "tiled", "--target", "mi355x", "tokens=6", "--db", db)["config"] == {"name": BEST}


def test_a_kernel_never_runs_at_a_size_that_does_not_list_it(db):
    device = Engine(unlisted=lambda name, tokens: name == BEST and tokens > 6)
    assert sizes_of(device.tune(db, [4, 16]), BEST) == {4, 5, 6}
    ran = [*device.trials, *((c, tokens) for entrants, tokens in device.finals for c in entrants)]
    assert max(tokens for c, tokens in ran if c.config.get("name") == BEST) == 6


@pytest.mark.parametrize(("default_us", "variant"), [(10, "rows"), (9, "engine")])
def test_a_row_may_tie_with_the_default_but_not_lose_to_it(db, default_us, variant):
    assert Engine(default_us).tune(db, [4]).families[0].sizes[0].variant == variant


def test_our_own_kernel_is_reported_where_it_is_faster_and_the_best_row_still_wins(db):
    for _ in range(2):
        (size,) = Engine(ours=0.1).tune(db, [4]).families[0].sizes
        assert (size.config, size.rival) == (
            {"name": BEST},
            {"variant": "tiled", "config": {"tile": 16}, "latency_us": 1.2},
        )


@pytest.mark.parametrize("size", [4, 6, 7])
def test_a_wrong_result_costs_a_kernel_only_that_size(db, size):
    report = Engine(wrong=[(BEST, size)]).tune(db, [4, 8])
    assert 8 in sizes_of(report, BEST) and size not in sizes_of(report, BEST)
    assert report.families[0].failures["incorrect"]["count"] == 1


def test_a_list_that_fails_leaves_the_default(db, caplog):
    class Broken(Engine):
        def listed(self, op, variant, shape):
            raise SetupError("no such script")

    assert Broken().tune(db, [4]).families[0].sizes[0].variant == "engine"
    assert "its candidates could not be listed: no such script" in caplog.text


def test_the_sampler_sees_the_numbers_and_words_that_differ():
    names = ["k_t16x64_w2", "k_t32x64_w2_async", "k_t32x64"]
    candidates = [Candidate("rows", Values(name=name)) for name in names]
    space = ListedSpace({1: candidates})
    assert sorted(map(str, space.axes.values())) == ["['rows']", "[0, 1]", "[0, 1]", "[16, 32]"]
    assert list(map(space.candidate, space.at(1).rows)) == candidates


def _run(config, x, out):
    if config.get("name") == "built" and not _built:
        with building("a module"):
            _built.append(time.sleep(3))
    if config.get("name") == "picky":
        raise NotImplementedError("not this size")
    time.sleep(0 if config else 0.002)
    out.copy_(x)


_built = []
LISTED = Op(
    "listed",
    "",
    [],
    [Variant("rows", _run, configs=lambda _: [{"name": "picky"}, {"name": "built"}]), Variant("engine", _run)],
    [Default("engine", {})],
    lambda shape, new: {"x": new.normal([4], torch.float32), "out": new.output([4], torch.float32)},
    lambda x, out: {"out": x},
    lambda shape: Tolerance(0, 0),
    incumbent="engine",
)


def test_a_flydsl_candidate_is_compiled_before_its_trial_s_timeout_and_within_the_budget():
    spec, calls = tiled_op(), []
    spec = replace(spec, variants={"tiled": replace(spec.variants["tiled"], needs="flydsl")})
    device = Device(spec)
    device.measure = lambda job, timeout_s, deadline, _: calls.append((type(job).__name__, timeout_s, deadline))
    runner, job = Runner(device, 2), TrialJob("tiled", Values(tokens=1), Candidate("tiled", Values(tile=16)), 1)
    for _ in range(2):
        runner.trial(job, 50)
    assert calls == [("FirstCallJob", 300, 50), ("TrialJob", 2, 50), ("TrialJob", 2, 50)]


def test_a_build_outlasts_the_timeout_in_a_real_child(tmp_path, db, caplog):
    campaign = write_campaign(tmp_path, {"op": "listed", "tokens": [1]}, timeout="2s")
    options = "--module", __file__, "--devices", "cpu", "--db", db
    assert run_json("tune", campaign, "--dry-run", *options)["families"][0]["sizes"][0]["new"] == 2
    (family,) = run_json("tune", campaign, *options)["families"]
    assert (family["sizes"][0]["config"], list(family["failures"])) == ({"name": "built"}, ["refused"])
    assert caplog.text.count("building a module") == 1
