# ruff: noqa: F811 - the fixtures are imported.
"""A campaign's page and reports show the present state, and only figures that were measured."""

import json
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from kernelpick.core.lookup import baselines
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.snapshot.trial import INTERPRETED, Trial
from kernelpick.core.spec.checks import AGAINST_STOCK, STOCK
from kernelpick.core.spec.op import Default, VariantSpec
from kernelpick.core.values import Candidate, Values
from kernelpick.service.dashboard.campaign import html_report, markdown_report, search_of
from kernelpick.service.dashboard.family import winners_of
from kernelpick.service.dashboard.rendering import family_link
from kernelpick.store import Store, tables
from kernelpick.store.comparisons import StoredComparison
from kernelpick.tuner import Workload
from scripts import ship
from tests.support import toy
from tests.support.in_process import run
from tests.support.pages import commands, dashboard, words
from tests.support.postgres import any_db  # noqa: F401
from tests.support.simulated import Device, against_an_engine, staircase, tiled_op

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


def test_an_incumbents_wrong_result_goes_once_it_passes(db):
    spec = against_an_engine()
    Device(spec, lambda config, shape: 5 if config else None).tune(db, [128])
    says(db, "1 candidate fails")
    Device(spec, lambda config, shape: 5 if config else 10).tune(db, [128])
    says(db, "0 candidates fail")


def test_a_winner_is_held_then_live_then_overridden_withdrawn_or_replaced(db):
    with Store(db, channel="canary") as store:
        run_id = toy.begin(store)
        store.promote(run_id, toy.promotion("mi355x", toy.winner(1, 8)), {})
    says(db, "held in canary")
    page, report = shown(db)
    assert "promoted" not in page + report
    ((publish,),) = {tuple(commands(text)) for text in (page, report)}
    run(*publish.split()[1:])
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


def test_a_winner_that_passes_its_floor_is_explained():
    def notes(share):
        result = {"sizes": [{"tokens": 8, "latency_us": 5.0, "floor_share": share}]}
        winner = replace(toy.winner(1, 8), latency_us={8: 5.0})
        return " ".join(winners_of(toy.promotion("mi355x", winner), toy.TOY, [result]).notes)

    assert "not a bound" in notes(1.26) and "not a bound" not in notes(0.9) and "plain read" in notes(0.9)


def test_vllms_heuristic_is_not_passed_off_as_our_variant_or_as_what_vllm_always_runs():
    spec = replace(toy.TOY, baseline="vLLM without tuned files")
    baseline = baselines.baseline_of(spec.name, {"baseline": "heuristic"}, spec)
    assert baseline.name == spec.baseline and baseline.note.startswith("The baseline is vLLM without tuned files.")


@pytest.mark.parametrize(
    ("model", "name"),
    [("Qwen/Qwen3-8B",) * 2, ("/m/Qwen3-8B/config.json", "Qwen3-8B"), ("/m/a--b_config.json", "a--b"), ("/m/c", "c")],
)
def test_a_comparison_has_a_short_name_and_a_prefill_figure_only_of_right_outputs(model, name):
    cases = [{"name": "decode 1", "speedup": 1.0}, {"name": "prefill 8192", "speedup": 1.4}]
    right, wrong = (
        StoredComparison(1, "stable", "", {"model": model, "cases": cases, "taken": [{}], "agrees": agrees})
        for agrees in (True, False)
    )
    assert (right.name, right.prefill_speedup, wrong.prefill_speedup) == (name, 1.4, None)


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


def test_every_shipped_layer_is_drawn_against_the_engine_and_it_or_its_stages_against_the_floor(db):
    layers = [p for p in shipped().promotions if shipped().ops[p.subject.op].incumbent]
    stages = [p for p in shipped().promotions if p.subject.op.startswith("moe_stage")]
    for promotion in layers + stages:
        sizes = baselines.figures_of(promotion, [])["sizes"]
        assert len(sizes) == sum(len(winner.latency_us) for winner in promotion.winners)
        assert all("speedup" in size for size in sizes)
        assert shipped().ops[promotion.subject.op].parts or all("floor_share" in size for size in sizes)
    page = words(family_page(db, "vllm.mxfp4_experts"))
    parts = page.partition("Parts of this size")[2]
    assert "vs vllm" in page and "Those that read weights have a floor" in parts
    assert "moe_stage1" in parts and "moe_stage2" in parts and len(set(re.findall(r"experts=(\d+)", parts))) == 1


def test_an_op_that_reads_no_weights_is_promised_no_floor(db):
    page = words(family_page(db, "moe_route"))
    assert "an op that reads no weights" in page and "Tuning" not in page


def test_a_run_that_was_killed_is_not_shown_as_running_for_ever(db):
    with Store(db) as store:
        store.begin_campaign({"name": "killed", "budget": 60}, "cpu", {}, [])
    with sa.create_engine(f"sqlite:///{db}").begin() as connection:
        connection.execute(tables.campaigns.update().values(created_at=datetime.now(UTC) - timedelta(hours=1)))
    assert "Interrupted" in run("report", "--markdown", "--db", db).stdout


def reports(db):
    with Store(db) as store:
        progress = store.progress()
        return markdown_report(store, progress), html_report(store, progress)


def test_a_report_leaves_out_a_family_that_the_campaign_no_longer_lists(db):
    device = Device(tiled_op(a=[5]))
    for width in (256, 512):
        device.tune(db, [16], shape={"width": width})
    assert [("width=256" in report, "width=512" in report) for report in reports(db)] == [(False, True)] * 2


def test_reports_clip_a_slow_start_name_the_baseline_and_count_trials_as_tune_does(db):
    slow = {"tile": 16, "a": 0}  # The default, which is timed first.
    device = Device(tiled_op(a=[0, 5]), lambda config, shape: 5000 if config == slow else staircase(config, shape))
    (first,) = device.tune(db, [16]).families
    with Store(db) as store:
        progress = store.progress()
        chart = search_of(store, progress, progress.families[0]).descent
    assert chart.ceiling < 3 < 100 < max(chart.clipped)
    markdown, html = reports(db)
    assert f"Finished: {first.trials} trials and " in markdown
    assert ("The axis is clipped" in html, html.count("<path ")) == (True, len(chart.clipped))
    assert all("best public kernel" in report for report in (markdown, html))
    (second,) = device.tune(db, [16, 64]).families
    assert f"{first.trials + second.trials} trials in 2 runs ({second.trials} new" in reports(db)[0]


def test_a_run_that_ended_early_gives_the_cause_and_what_is_left(db):
    device = Device(tiled_op())
    device.tune(db, [16], Workload(op="tiled", shape={"width": 32}, tokens=[16]), name="earlier")
    sizes = {64: [16], 32: [16, 64], 128: [16], 256: [16]}
    families = [{"op": "tiled", "family": {"width": width}, "tokens": tokens} for width, tokens in sizes.items()]
    with Store(db) as store:
        subject = replace(store.subjects("tiled")[0], family=Values(width=128))
        number = store.begin_campaign(
            {"name": "cut", "budget": 30, "families": families}, "mi355x", subject.toolchain, []
        )
        store.add_trials(number, subject, [Trial(Candidate("tiled", Values(tile=16)), "v1", 16, "ok", "", (5.0,))])
        store.end_campaign(number, "failed")
    device.tune(db, [16], shape={"width": 256}, name="later")
    left = "Of 4 families: 1 not reached, 1 tried without a winner, 1 tuned at only some sizes."
    states = {64: "tuned already", 32: "no winner at 1 of 2 sizes", 128: "no winner", 256: "not reached"}
    with Store(db) as store:
        ended = store.progress(number)
        for recorded, elapsed_s, word, cause in [
            ("failed", 33, "Out of budget", "The budget of 30 s ran out"),
            ("finished", 33, "Out of budget", "The budget of 30 s ran out"),
            ("failed", 5, "Failed", "an error before the end of its budget"),
            ("interrupted", 33, "Interrupted", "The same command resumes"),
        ]:
            progress = replace(ended, status=recorded, started_at=ended.finished_at - timedelta(seconds=elapsed_s))
            markdown, html = markdown_report(store, progress), html_report(store, progress)
            assert all(words in report for words in (cause, left, "width=256") for report in (markdown, html))
            assert f"{word}: 1 trial " in markdown
            assert all(f"| width={width} | {state} |" in markdown for width, state in states.items())


def test_the_tuner_records_the_families_that_it_will_not_reach(db):
    Device(tiled_op()).tune(db, [16], Workload(op="Tiled", shape={"Width": "128"}, tokens=[16]), budget=1e-6)
    assert "| width=128 | not reached |" in reports(db)[0]


def test_a_run_whose_candidates_all_failed_says_so(db):
    Device(tiled_op(), lambda config, shape: None).tune(db, [16])
    markdown, html = reports(db)
    assert ("Failed: " in markdown, "no winner: every candidate failed" in html) == (True, True)
