# ruff: noqa: F811 - the fixtures are imported.
"""A campaign's page and reports show the present state, and only figures that were measured."""

import json
from dataclasses import replace

import pytest

from kernelpick.core.lookup import baselines
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.snapshot.trial import INTERPRETED, Trial
from kernelpick.core.spec.checks import AGAINST_STOCK, STOCK
from kernelpick.core.spec.op import Default, VariantSpec
from kernelpick.core.values import Values
from kernelpick.service.dashboard.rendering import family_link
from kernelpick.store import Store
from scripts import ship
from tests.support import toy
from tests.support.in_process import run
from tests.support.pages import commands, dashboard, words
from tests.support.postgres import any_db  # noqa: F401
from tests.support.simulated import Device, staircase, tiled_op

SPEC = tiled_op()


def shown(db, run_id=None):
    """The page's text and the Markdown report."""
    with Store(db) as store:
        run_id = run_id or store.progress().id
    with dashboard(db) as get:
        return words(get(f"campaign?id={run_id}")), run("report", "--markdown", "--campaign", run_id, "--db", db).stdout


def says(db, *phrases, run_id=None):
    for text in shown(db, run_id):
        assert [phrase for phrase in phrases if phrase not in text] == [], text


def too_large(build):
    return replace(build, status="too_large", detail="planted") if build.candidate.config["tile"] == 128 else build


def test_a_failure_goes_once_its_candidate_passes(any_db):
    Device(SPEC, builds=too_large).tune(any_db, [128])
    Device(SPEC).tune(any_db, [128])
    says(any_db, "1 candidate fails")
    Device(SPEC).tune(any_db, [128], options={"retry_failed": True})
    for run_id in (1, 3):
        says(any_db, "0 candidates fail", run_id=run_id)
    page = shown(any_db, 1)[0]
    assert "planted" not in page and "1 candidate that failed earlier" in page and "went on in run 3" in page


@pytest.mark.parametrize(
    ("mended", "failing"),
    [
        (SPEC, "1 candidate fails"),
        (tiled_op("v2"), "0 candidates fail"),
        (tiled_op(tile=[16, 32]), "0 candidates fail"),
        (replace(SPEC, variants={"tiled": replace(SPEC.variants["tiled"], supports="tile < 99")}), "0 candidates fail"),
    ],
    ids=["not", "source", "space", "rule"],
)
def test_a_wrong_result_goes_only_with_a_change_to_the_op(db, mended, failing):
    Device(SPEC, lambda config, shape: None if config["tile"] == 128 else staircase(config, shape)).tune(db, [128])
    Device(mended).tune(db, [128], options={"retry_failed": True})
    says(db, failing)


def test_a_winner_is_held_then_live_then_overridden_withdrawn_or_replaced(db):
    with Store(db, channel="canary") as store:
        run_id = toy.begin(store)
        store.promote(run_id, toy.promotion("mi355x", toy.winner(1, 8)), {})
    says(db, "held in canary")
    page, report = shown(db)
    assert "promoted" not in page + report
    ((publish,),) = {tuple(commands(text)) for text in (page, report)}
    run(*publish.split()[1:], "--db", db)
    says(db, "live in canary")
    run("snapshot", "promote", "canary", "--db", db)
    says(db, "live in stable, canary")
    run("snapshot", "rollback", "--db", db)
    says(db, "withdrawn from stable")
    toy.record(db, toy.promotion("mi355x", toy.winner(1, 4), toy.winner(5, 8, block=64)))
    report = shown(db, run_id)[1]
    assert [row.split(" | ")[-1] for row in report.splitlines() if "rows" in row] == [
        "live in stable, canary |",
        "withdrawn from stable |",
    ]
    forbid = "forbid", "toy", "--target", "mi355x", "--variant", "rows", "--config", "block=64", "--reason", "hangs"
    run(*forbid, "--channel", "canary", "--db", db)
    says(db, "live in stable", "overridden in canary")
    toy.record(db, toy.promotion("mi355x", toy.winner(1, 8, block=256)))
    says(db, "replaced in stable", run_id=run_id + 1)


def test_a_campaign_that_changes_nothing_shows_the_winners_that_stood(any_db):
    device = Device(SPEC)
    first, again = (device.tune(any_db, [16, 128], name=name).families[0] for name in ("first", "again"))
    assert again.trials == 0
    figures = [f"{first.sizes[-1].latency_us:.2f}", f"{first.sizes[-1].speedup:.2f}x", "tile=128", "tuned already"]
    says(any_db, *figures, "live in stable")
    run("snapshot", "rollback", "--db", any_db)
    says(any_db, *figures, "withdrawn from stable")
    assert "out of budget" not in shown(any_db)[0]


@pytest.mark.parametrize(
    ("spec", "timing", "cause"),
    [(SPEC, INTERPRETED, "only rehearsed"), (replace(SPEC, launch={"recording": "r"}), "graph", "left alone")],
)
def test_a_run_that_could_promote_nothing_is_not_told_to_raise_its_budget(db, spec, timing, cause):
    subject = replace(toy.subject(), op="tiled", family=Values(width=64))
    definition = {"name": "c", "budget": 60, "families": [{"op": "tiled", "family": subject.family, "tokens": [16]}]}
    with Store(db) as store:
        run_id = store.begin_campaign(definition, "mi355x", subject.toolchain, [spec])
        store.add_trials(run_id, subject, [Trial(toy.candidate("tiled", tile=16), "v1", 16, "ok", timing=timing)])
        store.end_campaign(run_id, "finished")
    says(db, cause)
    assert "--budget" not in "".join(shown(db))


def family_page(db, op):
    with Store(db) as store, dashboard(db) as get:
        return get(family_link(next(p.subject for p in store.live_snapshot().promotions if p.subject.op == op)))


@pytest.mark.parametrize(
    ("name", "variant", "changes"),
    [
        ("engine", VariantSpec("engine", "v1", {}), {"incumbent": "engine", "defaults": [Default("engine", {})]}),
        ("json", VariantSpec("peer", "v1", {}, needs="json.decoder"), {}),
    ],
    ids=["incumbent", "peer"],
)
def test_the_engines_own_kernel_is_the_baseline_where_it_was_timed(db, name, variant, changes):
    spec = replace(SPEC, variants={**SPEC.variants, variant.name: variant}, **changes)
    Device(spec, lambda config, shape: staircase(config, shape) if config else 36).tune(db, [16])
    says(db, f"vs {name}", "3.00x", "No floor was stored")
    assert f"<title>{name}: 36.00 µs at tokens=16</title>" in family_page(db, "tiled")


def test_a_recorded_launch_says_what_it_was_checked_against(db):
    variants = {STOCK: VariantSpec(STOCK, "v1", {}), AGAINST_STOCK: replace(SPEC.variants["tiled"], name=AGAINST_STOCK)}
    spec = replace(SPEC, variants=variants, defaults=[Default(STOCK, {})], incumbent=STOCK, launch={"recording": "r"})
    Device(spec, lambda config, shape: staircase(config, shape) if config else 36).tune(db, [16])
    phrases = "checked against the stock launch's output, not a reference", "vs stock", "has no floor"
    says(db, *phrases)
    assert all(phrase in words(family_page(db, "tiled")) for phrase in phrases)
    with dashboard(db) as get:
        assert phrases[0] in words(get("which?op=tiled"))


def test_shipping_keeps_the_baseline_and_floor_and_a_page_without_them_says_so(db, tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "_shipped", dict)
    empty = str(tmp_path / "empty.db")
    assert "No baseline's times were stored with these winners. No floor" in words(family_page(empty, "vllm.linear"))
    with Store(db) as store:
        run_id = toy.begin(store)
        for each in (
            next(p for p in shipped().promotions if p.subject.op == op) for op in ("vllm.linear", "moe_stage2")
        ):
            size = {"tokens": 1, "latency_us": each.winners[0].latency_us[1], "speedup": 77.0, "floor_share": 0.5}
            store.promote(run_id, each, {"sizes": [size, size | {"tokens": 4, "speedup": 88.0}]})
    kept = {key: [result] for key, result in json.loads(ship.winners(db)[1]).items()}
    monkeypatch.setattr(baselines, "_shipped", lambda: kept)
    assert ship.winners(None)[1] == ship.winners(db)[1]
    linear, stage = (words(family_page(empty, op)) for op in ("vllm.linear", "moe_stage2"))
    assert "vs vllm of floor" in linear and "77.00x 50%" in linear and "88.00x" not in linear
    assert "50%" in stage and "77.00x" not in stage and "nobody runs" in stage
    assert "timed against the engine's own kernel: vllm.mxfp4_experts" in stage
