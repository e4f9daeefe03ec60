"""A program's kernels with winners, under Triton's interpreter."""

import functools
import importlib
import logging
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from triton.runtime.errors import OutOfResources
from triton.runtime.interpreter import InterpretedFunction

from kernelpick import kernels
from kernelpick.core.hardware.target import CPU
from kernelpick.core.spec.rules import parse_rule
from kernelpick.core.values import Values
from kernelpick.engines import override
from kernelpick.engines.launches.overrides import Overrides
from kernelpick.engines.launches.reading import Recording
from kernelpick.engines.launches.shipped import SHIPPED
from kernelpick.engines.launches.workloads import workloads_of
from kernelpick.kernels.runtime import dispatch, hardware
from kernelpick.resolver import Resolver
from kernelpick.store import Store
from kernelpick.tuner import Campaign, Workload
from kernelpick.tuner.workflows.tuning import run_campaign
from tests.support.harness import server
from tests.support.recorded import candidate_of, record, surveyed, winning
from tests.support.released import released
from tests.support.simulated import Device, fleet_of


@pytest.fixture
def launches(monkeypatch):
    """What reaches Triton, by name. A launch with 16 warps does not fit."""
    seen, run = [], InterpretedFunction.run

    def watched(kernel, *args, **kwargs):
        seen.append(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
        if kwargs.get("num_warps") == 16:
            raise OutOfResources(2, 1, "threads")
        return run(kernel, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", watched)
    return seen


@pytest.fixture
def serve(program, folder):
    def serve(call, variant, low=1, high=10**7, **config):
        record(folder, call)
        (replays,) = surveyed(folder, program.__file__).kernels.values()
        dispatch.use_snapshot(winning((replays, candidate_of(replays, variant, **config)), low=low, high=high))

    return serve


def last(launches, *names):
    return tuple(launches[-1].get(name) for name in names)


def test_a_winner_runs_in_its_range_and_family_and_nowhere_else(program, serve, launches):
    serve(program.run_scale, "against_stock.tiles", low=33, high=200, BLOCK=64, num_warps=2)
    assert override() == override() == ["launching.scale"]
    for _ in range(2):
        for size, wanted in {33: (64, 2, 1), 130: (64, 2, 3), 32: (16, None, 2), 201: (16, None, 13)}.items():
            program.run_scale(size)
            assert (*last(launches, "BLOCK", "num_warps"), launches[-1]["grid"][0]) == wanted
    x = program.random(64)
    for arguments, options in (
        ((x.half(), x, 64, 1.0, 16), {}),
        ((x, x, 64, 1.0, 32), {}),
        ((x, x, 64, 1.0, 16), {"num_stages": 5}),
    ):
        program.scale[(2,)](*arguments, **options)
        assert last(launches, "BLOCK", "num_warps") == (arguments[-1], None)
    program.scale[lambda named: (64 // named["BLOCK"],)](out=x, x=x, BLOCK=16, factor=3.0, n_elements=64)
    assert last(launches, "BLOCK", "grid") == (64, (1, 1, 1))
    assert type(program.add) is InterpretedFunction


def test_a_grid_that_is_a_list_may_be_changed_afterwards(program, serve, launches):
    serve(program.run_scale, "against_stock", low=1000)
    override()
    x, grid = program.random(64), [4]
    program.scale[grid](x, x, 64, 1.0, 16)
    grid[0] = 1
    program.scale[[4]](x, x, 64, 1.0, 16)
    assert launches[-1]["grid"][0] == 4


def test_many_keywords_go_on_by_place_with_each_calls_own_values(program, serve):
    x, out = program.random(16), program.random(16)

    def launch(**changed):
        given = {"f": 0.5, "e": 4.0, "d": 3.0, "c": 2.0, "b": 1.0, "a": 9.0, "out": out, "x": x} | changed
        program.blend[(1,)](**given, num_stages=3)
        return out

    calls = [{}, {"b": 5.0}, {"g": 3.0}, {"BLOCK": 16, "a": 0.0}, {"x": x.half()}, {"f": 7.0}]
    wanted = [launch(**changed).clone() for changed in calls]
    serve(launch, "against_stock", num_warps=2, num_stages=1)
    override()
    with mock.patch.object(InterpretedFunction, "run", autospec=True, side_effect=InterpretedFunction.run) as run:
        assert all(launch(**changed).equal(own) for changed, own in zip(calls, wanted, strict=True))
    winner, stock = {"num_warps": 2, "num_stages": 1, "grid": (1, 1, 1)}, {"num_stages": 3, "grid": (1,)}
    options = [own | {"warmup": False} for own in (*[winner] * 4, stock, winner)]
    assert [call.kwargs for call in run.call_args_list] == options


@pytest.mark.parametrize("why", ["an option", "a hook", "keyword-only"])
def test_keywords_stay_where_that_matters(program, serve, why):
    kernel, name = (program.starred, "WIDTH") if why == "keyword-only" else (program.staged, "num_stages")
    if why == "a hook":
        kernel, name = program.blend, "f"
        kernel.add_pre_run_hook(lambda **named: None)

    def launch():
        kernel[(1,)](x=program.random(16), out=program.random(16), a=1, b=2, c=3, d=4, e=5, **{name: 3})

    with mock.patch("triton.runtime.interpreter.GridExecutor"):
        serve(launch, "against_stock", num_warps=2)
    override()
    with mock.patch.object(InterpretedFunction, "run", autospec=True) as run:
        launch()
    assert run.call_args.kwargs["num_warps"] == 2 and name in run.call_args.kwargs


def test_a_tensor_in_an_integers_place_is_another_family(program, serve, launches):
    x = program.random(64)
    serve(lambda: program.scale[(2,)](x, x.clone(), 32, 2, 16), "against_stock", num_warps=1)
    override()
    with mock.patch("triton.runtime.interpreter.GridExecutor"):
        for factor in (2, x):
            program.scale[(2,)](x, x, 32, factor, 16)
    assert [each.get("num_warps") for each in launches[-2:]] == [1, None]


def test_an_autotuned_kernel_does_not_benchmark_where_it_has_a_winner(program, serve, launches):
    serve(program.run_negate, "against_stock", high=99, BLOCK=32, num_warps=1)
    program.negate.cache.clear()
    override()
    launches.clear()
    program.run_negate(64)
    program.run_negate(70)
    assert [(each["BLOCK"], each["num_warps"], each["EVEN"], each["grid"](each)[0]) for each in launches] == [
        (32, 1, True, 2),
        (32, 1, False, 3),
    ]
    assert program.negate.best_config.kwargs["BLOCK"] == 32
    program.run_negate(100)
    assert last(launches, "BLOCK", "num_warps") == (8, 2) and len(launches) == 2 + 4 + 1


def test_a_winner_that_is_pruned_gives_way(program, serve, launches, caplog):
    serve(program.run_negate, "against_stock", BLOCK=128)
    override()
    program.run_negate()
    assert last(launches, "BLOCK") == (8,) and "does not offer those tiles" in caplog.text


def test_a_winner_that_will_not_launch_is_tried_once(program, serve, launches, caplog):
    serve(program.run_scale, "against_stock", num_warps=16)
    override()
    launches.clear()
    program.run_scale(40, 40, 50)
    assert [each.get("num_warps") for each in launches] == [16, None, None, None]
    assert caplog.text.count("will not launch here (OutOfResources)") == 1


@pytest.mark.parametrize(
    "change", [{"grid": {1: "1 + n_elements // 100 * 65535"}}, {"limits": "BLOCK <= stock_BLOCK or x_0 < 100"}]
)
def test_no_winner_breaks_a_grids_limit_or_a_rule(program, serve, launches, change):
    program.SCALE_TILES = replace(program.SCALE_TILES, **change)
    serve(program.run_scale, "against_stock.tiles", BLOCK=64)
    override()
    program.run_scale(99, 100)
    assert [each["BLOCK"] for each in launches[-2:]] == [64, 16]


@pytest.mark.parametrize(
    ("page", "width", "requests", "is_served"),
    [(16, 520, 64, True), (16, 521, 1, False), (1056, 249, 1, True), (1056, 249, 64, False)],
)
def test_larger_attention_tiles_never_read_past_a_block_tables_memory(page, width, requests, is_served):
    rule = parse_rule(SHIPPED[0].limits)
    scope = dict.fromkeys(rule.names, 0) | {"USE_CAUSAL": 1, "HEAD_SIZE": 256, "num_queries_per_kv": 8}
    scope |= {"BLOCK_M": 128, "TILE_SIZE": 64, "stock_TILE_SIZE": 32, "num_warps": 8}
    assert rule.holds(scope | {"BLOCK_SIZE": page, "block_tables_ptr_1": width, "num_seqs": requests}) == is_served


def test_a_further_size_is_served_in_its_own_bucket_only(program, serve, launches):
    program.SCALE_TILES = replace(program.SCALE_TILES, sizes={"tokens": "n_elements", "rows": "out_0"})
    serve(lambda: program.run_scale(33), "against_stock", num_warps=1)
    override()
    for rows, warps in ((17, 1), (64, 1), (16, None), (65, None)):
        program.scale[(1,)](program.random(16), program.random(rows), 16, 1.0, 16)
        assert last(launches, "num_warps") == (warps,)


@pytest.mark.parametrize(("recorded", "served"), [([(64, 1), (64, 40)], [1, None]), ([(16, 1), (64, 7)], [1, 1])])
def test_a_grid_that_tokens_do_not_tell_has_winners_of_its_own(program, folder, launches, recorded, served):
    def launch(tokens, programs):
        program.scale[(programs,)](program.random(64), program.random(64), tokens, 2.0, 16)

    del program.SCALE_TILES
    record(folder, *(functools.partial(launch, *sizes) for sizes in recorded))
    (replays,) = surveyed(folder, program.__file__).kernels.values()
    assert len(replays.launches) == 2
    replays.launches.popitem()
    dispatch.use_snapshot(winning((replays, candidate_of(replays, "against_stock", num_warps=1))))
    override()
    for programs in (1, 40):
        launch(64, programs)
    assert [each.get("num_warps") for each in launches[-2:]] == served


def test_an_autotuned_winner_whose_grid_is_too_large_gives_way(program, serve, caplog):
    serve(program.run_negate, "against_stock", BLOCK=32)
    override()
    x, out = program.random(8), program.random(8)
    program.negate[lambda named: (1, 1 if named["BLOCK"] == 8 else 1 << 16)](x, out, 8, width=32)
    assert out.equal(-x) and "will not launch here (GridTooLarge)" in caplog.text


@pytest.mark.parametrize(("edit", "warps"), [("* factor,  # A comment.\n mask", 1), ("* factor + 0, mask", None)])
def test_a_module_gets_its_winners_when_it_is_imported_unless_it_has_changed(program, serve, launches, edit, warps):
    serve(program.run_scale, "against_stock", num_warps=1)
    file = Path(sys.modules.pop("launching").__file__)
    file.write_text(file.read_text().replace("* factor, mask", edit))
    assert override() == ["launching.scale"] and "launching" not in sys.modules
    importlib.import_module("launching").run_scale(33)
    assert last(launches, "num_warps") == (warps,)


def test_a_new_snapshot_or_toolchain_takes_a_winner_back(program, serve, launches):
    serve(program.run_scale, "against_stock", num_warps=1)
    snapshot = dispatch.current().embedding().snapshot
    override()
    program.run_scale(33)
    dispatch.use_resolver(None)
    program.run_scale(33)
    dispatch.use_snapshot(snapshot)
    with mock.patch("kernelpick.kernels.runtime.hardware.toolchain_for", return_value=Values(torch="9.0.0")):
        program.run_scale(33)
    assert [each.get("num_warps") for each in launches[-3:]] == [1, None, None]


def test_a_warm_up_compiles_the_winners_of_any_size(program, serve, launches):
    serve(program.run_scale, "against_stock.tiles", low=5000, BLOCK=64)
    override()
    program.scale.warmup(torch.float32, torch.float32, 1, 1.0, 16, grid=(1,))
    assert [(each["BLOCK"], each["warmup"]) for each in launches[-2:]] == [(16, True), (64, True)]


def test_the_stock_launch_is_what_is_recorded(program, serve, folder):
    serve(program.run_scale, "against_stock.tiles", BLOCK=64)
    in_an_engine = Overrides(logging.getLogger()).apply
    record(again := folder.with_name("again"), in_an_engine, override, lambda: program.run_scale(33))
    assert Recording(again).kernels[0].distinct[0].arguments["BLOCK"] == 16


def test_winners_go_through_a_server_that_a_released_resolver_still_follows(program, folder, launches, db, tmp_path):
    program.SCALE_TILES = replace(program.SCALE_TILES, sizes={"tokens": "n_elements", "rows": "grid1"})
    record(folder, program.run_scale)
    (replays,) = surveyed(folder, program.__file__).kernels.values()
    device = Device(replays.spec, lambda config, _: 1000 / config.get("BLOCK", 16), target="cpu")
    device.machine = replace(device.machine, toolchain=hardware.toolchain_for(CPU))
    with Store(db) as store:
        campaign = Campaign(workloads=[Workload(**workload) for workload in workloads_of(replays)])
        digest = run_campaign(campaign, fleet_of(device), store).snapshot
    with server(db) as url, Resolver(url, timeout_s=60, poll_s=None) as resolver:
        kernels.use_resolver(resolver)
        override()
        program.run_scale(50)
        script = "from kernelpick.resolver import Resolver as R; print(json.dumps(R(sys.argv[1], timeout_s=60).digest))"
        assert released(tmp_path, script, url) == digest
    assert last(launches, "BLOCK") == (64,)
