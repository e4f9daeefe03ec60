import json
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from kernelpick.cli.tune_report import exit_on_problems, print_report
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.snapshot.trial import OUT_OF_BUDGET
from kernelpick.resolver import Resolver
from kernelpick.store import Store
from kernelpick.tuner.promotion.report import SizeResult
from tests.support import harness
from tests.support.in_process import run, run_json
from tests.support.simulated import Device, tiled_op
from tests.support.toy import promotion, record, snapshot, winner

TUNED = promotion("mi355x", winner(1, 8))
RESOLVE = ["resolve", "toy", "--target", "mi355x", "tokens=1", "hidden=1024"]


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "tuned.json"
    path.write_text(snapshot(TUNED).to_json())
    return path


def test_publish_resolve_and_export(db, tmp_path):
    record(db, TUNED, publish=False)
    assert "unknown op 'toy'" in run(*RESOLVE, "--db", db, status=2).stderr
    digest = run_json("snapshot", "publish", "--db", db)["snapshot"]
    choice = harness.run_json(*RESOLVE, KERNELPICK_DB=db)
    assert (choice["match"], choice["config"], choice["snapshot"]) == ("exact", {"block": 128}, digest)
    path = tmp_path / "exported.json"
    assert run_json("export", "--format", "snapshot", "-o", path, "--db", db)["snapshot"] == digest
    assert Resolver(path).resolve("toy", target="mi355x", tokens=1, hidden=1024).to_dict() == choice


def test_without_a_database_the_shipped_winners_answer_and_none_is_made(tmp_path):
    shape = "tokens=1", "hidden=7168", "experts=896"
    assert run_json("resolve", "router_projection", "--target", "gfx950", *shape)["snapshot"] == shipped().digest
    assert [op["name"] for op in run_json("ops")["ops"]] == sorted(shipped().ops)
    assert list(tmp_path.iterdir()) == []


def test_ops_lists_fields_and_variants(db):
    record(db)
    listing = run("ops", "--db", db).stdout
    for part in ("router_projection", "one of bf16, e4m3fn, e4m3fnuz; by default bf16", "variant rows", "64, 128, 256"):
        assert part in listing


def test_resolve_explains(file):
    text = run(*RESOLVE, "--source", file, "--toolchain", "triton=3.9.0").stdout
    shown = dict(line.split(maxsplit=1) for line in text.splitlines())
    assert (shown["config"], shown["match"], shown["stale"]) == ("block=128", "exact", "true")
    choice = run_json(*RESOLVE, "fused=true", "--source", file, "--explain")
    assert choice["match"] == "default"
    assert "the winners for fused=false are for another family than fused=true" in choice["explanation"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--target", "mi999"], "unknown target 'mi999'"),
        (["dtyp=bf16"], "Did you mean 'dtype'"),
        (["fused"], "'fused' is not name=value"),
        (["--db", "k.db"], "give one"),
    ],
)
def test_bad_input_exits_2_with_one_line(file, more, message):
    done = harness.run(*RESOLVE, "--source", file, *more, "--json", status=2)
    assert message in json.loads(done.stdout)["error"]
    assert message in done.stderr and done.stderr.count("\n") == 1


def test_a_dead_server_is_a_failure_and_not_the_shipped_answer():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        done = harness.run(*RESOLVE, "--source", f"http://127.0.0.1:{held.getsockname()[1]}", status=1)
    assert "no snapshot from" in done.stderr and not done.stdout


def test_a_damaged_database_changes_nothing(db, file):
    Path(db).write_text("damaged " * 100)
    before = file.read_bytes()
    for command in (["snapshot", "publish"], ["export", "--format", "snapshot", "-o", file]):
        assert "not a database" in run(*command, "--db", db, status=2).stderr
    assert (Path(db).read_text(), file.read_bytes()) == ("damaged " * 100, before)


def test_export_refuses_a_bad_destination(db, tmp_path):
    assert (
        "cannot write" in run("export", "--format", "snapshot", "-o", tmp_path / "absent" / "k.json", status=2).stderr
    )
    assert "database itself" in run("export", "--format", "snapshot", "-o", db, "--db", db, status=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_a_usage_error_is_json_too():
    assert "--colour" in run_json("ops", "--colour", status=2)["error"]


def test_help_and_a_lookup_import_nothing_heavy(tmp_path):
    lookup = ["resolve", "gemm", "--target", "h100", "tokens=1", "n=64", "k=64", "--db", tmp_path / "none.db"]
    for arguments in (["--help"], lookup):
        lines = harness.run(*arguments, PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
        imported = {line.rpartition("|")[2].strip() for line in lines}
        assert imported & {"typer", "torch", "sqlalchemy", "optuna", "fastapi", "httpx"} == {"typer"}


def test_a_file_of_the_wrong_kind_is_named_for_what_it_is(db, tmp_path):
    Store(db).close()
    assert "is a database, not a snapshot" in run(*RESOLVE, "--source", db, status=2).stderr
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert "kernelpick plan" in run("tune", tmp_path / "config.json", status=2).stderr


def test_ops_takes_a_name():
    assert [op["name"] for op in run_json("ops", "gemm")["ops"]] == ["gemm"]


def test_a_tune_says_that_the_baseline_of_the_experts_is_unfused(db, capsys):
    report = Device(tiled_op(a=[5])).tune(db, [16])
    print_report(replace(report, families=[replace(report.families[0], op="moe_stage2", baseline="PyTorch")]))
    printed = capsys.readouterr().out
    assert "which nobody runs" in printed and " vs " not in printed and "1.00x" not in printed


def test_a_tune_names_what_differs_between_ranges_and_what_is_left(db, capsys):
    report = Device(tiled_op(a=[5])).tune(db, [16, 128])
    report.families[0].sizes.append(SizeResult(9999, OUT_OF_BUDGET))
    print_report(report)
    exit_on_problems(report)
    printed, said = capsys.readouterr()
    assert "\n  16          tiled tile=16\n" in printed and "tokens 9999: the budget" in printed
    assert "1 of 3 sizes is not tuned" in said


def test_a_tune_without_a_winner_offers_engines_nothing(db, capsys):
    report = Device(tiled_op(a=[5])).tune(db, [16])
    family = replace(report.families[0], sizes=[SizeResult(16, "every candidate failed")], trials=1)
    print_report(replace(report, families=[family], snapshot="0" * 64))
    printed = capsys.readouterr().out
    assert "1 new trial\n" in printed
    assert "no winner from this run" in printed and "Engines get it" not in printed
