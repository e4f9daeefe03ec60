# ruff: noqa: F811 - the fixtures are imported.
"""`force` and `forbid`."""

import json
import re
from dataclasses import replace

import pytest

from kernelpick.core.spec.op import Default
from kernelpick.resolver import Resolver
from kernelpick.store import Store
from tests.support import mock_vllm
from tests.support.engine_files import GEMM, GEMM_FILE, GEMM_HEADER, VLLM_FILE, gemm_row, tiles, write
from tests.support.in_process import run, run_json
from tests.support.postgres import any_db  # noqa: F401
from tests.support.rollout import block, served, tune
from tests.support.toy import TOY

FAMILY = "toy", "--target", "mi355x", "hidden=1024"


def override(kind, db, *arguments, **options):
    return run_json(kind, *arguments, "--reason", "it hangs", "--db", db, **options)


def test_a_forbidden_winner_gives_way_to_the_next_best_that_passed_and_then_to_the_default(any_db, tmp_path):
    before = tune(any_db, {128: 5.0, 256: 6.0, 64: None})
    tune(any_db, {128: 5.0}, hidden=2048, publish=False)
    first = override("forbid", any_db, *FAMILY, "tokens=8")["name"]
    choice = served(any_db)
    assert (choice.config, choice.evidence, choice.latency_us) == ({"block": 256}, "measured", 6.0)
    assert block(any_db, hidden=2048) is None
    second = override("forbid", any_db, "toy", "--target", "gfx950", "--variant", "rows")["name"]
    explained = run_json("resolve", *FAMILY, "tokens=8", "--explain", "--db", any_db)
    assert (explained["variant"], explained["match"]) == ("tiles", "default")
    assert f"is forbidden ({second}: it hangs)" in explained["reason"]
    assert sum(note.startswith("forbid ") for note in explained["explanation"]) == 2
    assert served(any_db, target="mi300x").variant == served(any_db, hidden=4096, target="h100").variant == "rows"
    assert served(any_db, hidden=4096).variant == "tiles"

    assert [each["name"] for each in run_json("forbid", "--list", "--db", any_db)["overrides"]] == [second, first]
    assert "Valid: none" in run("force", "--undo", first, "--db", any_db, status=2).stderr
    run("forbid", "--undo", second, "--db", any_db)
    assert run_json("forbid", "--undo", first, "--db", any_db)["snapshot"] == before


def test_a_forbid_serves_no_winner_that_is_held_or_another_channels(any_db):
    tune(any_db, {128: 5.0, 256: 6.0})
    tune(any_db, {64: 1.0, 128: 5.0, 256: 6.0}, "canary")
    override("forbid", any_db, *FAMILY, "tokens=8")
    assert [block(any_db), block(any_db, "canary")] == [256, 64]
    tune(any_db, {64: 1.0, 256: None}, publish=False)
    override("forbid", any_db, *FAMILY, "--variant", "plain")
    assert block(any_db) is None


def test_a_promoted_override_is_undone_as_the_promotion_says(db, monkeypatch):
    tune(db, {128: 5.0, 256: 6.0})
    run("snapshot", "start", "canary", "--db", db)
    monkeypatch.setenv("KERNELPICK_CHANNEL", "canary")
    override("forbid", db, *FAMILY, "tokens=8")
    said = run("snapshot", "promote", "canary", "--db", db).stdout
    assert block(db) == 256
    run(*said.partition("To undo this: kernelpick")[2].split())
    assert block(db) == 128


def test_an_export_removes_only_its_own_files_that_are_no_longer_live(db, tmp_path):
    out, names = tmp_path / "out", [f"E={experts},N=768,device_name=NVIDIA_H200.json" for experts in (8, 16, 32, 64)]
    kept, withdrawn, edited, foreign = names

    def export(origin, **options):
        return run("export", "--format", "vllm", "-o", out, "--db", origin, **options).stderr

    for name, origin in zip(names, (db, db, db, tmp_path / "other.db"), strict=True):
        run("import", write(tmp_path / name, json.dumps(tiles(1))), "--db", origin)
        export(origin)
    write(out / edited, "{}")
    run("snapshot", "rollback", "--db", db)
    run("snapshot", "rollback", "--db", db)
    assert f"removed {withdrawn}" in export(db)
    assert {path.name for path in out.glob("*.json")} == {kept, edited, foreign}
    run("snapshot", "rollback", "--db", db)
    assert f"delete {out / kept}" in export(db, status=2)


def test_overrides_outlast_tunes_imports_and_rollbacks_and_travel(db, tmp_path):
    tune(db, {128: 5.0, 256: 6.0})
    override("forbid", db, *FAMILY, "tokens=8")
    override("force", db, *FAMILY, "tokens=20-32", "--variant", "tiles", "--config", "tile=64")
    tune(db, {128: 2.0, 64: 3.0, 256: 4.0})
    digest = run_json("import", write(tmp_path / GEMM_FILE, GEMM_HEADER, gemm_row(16)), "--db", db)["snapshot"]
    assert (block(db), served(db, tokens=20).config) == (64, {"tile": 64})
    for kind in ("bundle", "snapshot"):
        run("export", "--format", kind, "-o", tmp_path / kind, "--db", db)
    assert run_json("import", tmp_path / "bundle", "--db", tmp_path / "other.db")["snapshot"] == digest
    resolver = Resolver(tmp_path / "snapshot")
    assert resolver.resolve("toy", target="mi355x", tokens=20, hidden=1024) == served(db, tokens=20)
    run("snapshot", "rollback", "--db", db)
    assert "lifts no override" in run("snapshot", "rollback", "--db", db).stderr
    assert block(db) != 128 and served(db, tokens=20).config == {"tile": 64}


def test_a_forced_config_is_measured_only_where_it_was(db):
    tune(db, {128: 5.0})
    override("force", db, *FAMILY, "tokens=1-16")
    assert [served(db, tokens=n).evidence for n in (8, 16)] == ["measured", "none"]
    name = override("force", db, "toy", "--target", "gfx950", "hidden=1024", "tokens=8", "--config", "block=256")[
        "name"
    ]
    choice = served(db)
    assert (choice.config, choice.match, choice.evidence, choice.latency_us) == ({"block": 256}, "exact", "none", None)
    assert choice.reason.startswith(f"forced ({name}: it hangs)")
    assert (block(db, tokens=7), block(db, hidden=2048), block(db, target="mi300x")) == (128, None, None)
    notes = run_json("resolve", *FAMILY, "tokens=8", "--explain", "--db", db)["explanation"]
    assert notes[0].startswith(f"rows(block=128) gives way to force {name}") and "a later force" in notes[1]
    override("forbid", db, *FAMILY, "--variant", "rows", "--config", "block=256")
    assert block(db) == 128


REFUSED = {
    "force hidden=1024 --variant rows": "at tokens=65.*Give tokens=1-64",
    "force hidden=192 tokens=8 --variant rows --config block=128": "hidden % block",
    "force hidden=1024 tokens=8 --config block=100": "one of 64, 128, 256",
    "force hidden=1024 tokens=8 --config blok=64": "Did you mean 'block'",
    "force hidden=1024 tokens=9-8": "bad tokens",
    "force tokens=8": "hidden",
    "forbid hidden=1024": "name a --variant",
    "forbid --variant row": "Did you mean 'rows'",
    "forbid hidden=1024 tokens=8 --variant rows": "at every size",
    "forbid --variant rows --list": "only --list",
}


def test_what_the_op_does_not_allow_is_refused(db):
    live = tune(db, {128: 5.0})
    for arguments, message in REFUSED.items():
        kind, *rest = arguments.split()
        assert re.search(message, override(kind, db, "toy", "--target", "mi355x", *rest, status=2)["error"])
    assert served(db).snapshot == live


def test_an_override_needs_a_reason_and_keeps_to_its_channel(db):
    tune(db, {128: 5.0, 256: 6.0})
    run("snapshot", "start", "canary", "--db", db)
    assert "--reason" in run("forbid", *FAMILY, "tokens=8", "--db", db, status=2).stderr
    name = override("forbid", db, *FAMILY, "tokens=8", "--channel", "canary")["name"]
    assert (block(db), block(db, "canary")) == (128, 256)
    run("snapshot", "promote", "canary", "--db", db)
    assert "--channel stable" in run("forbid", "--undo", name, "--channel", "canary", "--db", db, status=2).stderr
    assert (block(db), block(db, "canary")) == (256, 256)


@pytest.mark.parametrize(("second_us", "variant"), [(6.0, "rows"), (8.0, "plain")])
def test_an_engines_own_kernel_gives_way_only_to_a_candidate_that_beat_it(db, second_us, variant):
    spec = replace(TOY, defaults=[Default("plain", {})], incumbent="plain")
    tune(db, {128: 5.0, 256: second_us, 0: 7.0}, spec=spec)
    override("forbid", db, *FAMILY, "tokens=8")
    assert (served(db).variant, served(db).match == "default") == (variant, variant == "plain")
    assert "last resort" in override("forbid", db, *FAMILY, "--variant", "plain", status=2)["error"]


@pytest.mark.parametrize(
    ("arguments", "still_served"),
    [
        ("--target cpu --variant torch", True),
        ("--target cpu tokens=8 n=64 k=64", True),
        ("--target gfx950 --variant torch", True),
        ("--target gfx950 n=64 k=64 --variant torch", False),
        ("--target gfx950 --variant matrix_unit", False),
        ("--target cpu --variant torch --config upcast=true", False),
    ],
)
def test_a_forbid_says_when_its_candidate_is_still_served(db, arguments, still_served):
    said = run("forbid", "gemm", *arguments.split(), "--reason", "it hangs", "--db", db).stderr
    assert ("is still served" in said) == still_served
    (listed,) = run_json("forbid", "--list", "--db", db)["overrides"]
    assert run_json("forbid", "--undo", listed["name"], "--db", db)["still_served"] is None
    assert bool(override("forbid", db, "gemm", *arguments.split())["still_served"]) == still_served


def test_aiters_files_follow_the_overrides(db, tmp_path):
    for rows in ([gemm_row(16, 1, us=2.0), gemm_row(32, 1), gemm_row(64, 3)], [gemm_row(16, 2, us=3.0)]):
        run("import", write(tmp_path / GEMM_FILE, GEMM_HEADER, *rows), "--db", db)
    family = GEMM, "--target", "mi355x", "N=512", "K=64"
    override("forbid", db, GEMM, "--target", "gfx950", "--config", "kernelName=tile_1")
    override("force", db, *family, "tokens=64", "--config", "kernelId=7 kernelName=tile_7")
    assert "a value like 7" in override("force", db, *family, "tokens=64", "--config", "kernelId=x", status=2)["error"]
    assert "no entry" in override("force", db, *family, "tokens=4096", status=2)["error"]
    choices = [run_json("resolve", *family, f"tokens={m}", "--db", db) for m in (16, 32, 64)]
    assert [(c["config"].get("kernelId"), c["evidence"]) for c in choices] == [
        (2, "imported"),
        (None, "none"),
        (7, "none"),
    ]
    run("export", "--format", "aiter", "-o", tmp_path / "out", "--db", db)
    lines = (tmp_path / "out" / GEMM_FILE).read_text().splitlines()
    assert lines[1:] == [gemm_row(16, 2, us=3.0), "gfx950,256,64,512,64,ck,7,0,0,tile_7,0,0,0"]


def test_vllms_files_follow_the_overrides(db, tmp_path):
    with Store(db) as store:
        tuned = mock_vllm.promotion([(1, 8, 64)])
        store.promote(store.begin_campaign({"name": "moe"}, "h100", {}, [mock_vllm.SPEC]), tuned, {})
    run("import", write(tmp_path / VLLM_FILE.replace("E=8", "E=3"), tiles(1, 8, 64)), "--db", db)
    override("forbid", db, "vllm.fused_moe", "--target", "h100", "E=3", "N=64", "tokens=8")
    family = [f"{name}={str(value).lower()}" for name, value in tuned.subject.family.items()]
    override("force", db, tuned.subject.op, "--target", "h100", *family, "tokens=1-4", "--config", "BLOCK_SIZE_M=32")
    run("export", "--format", "vllm", "-o", tmp_path / "out", "--db", db)
    imported, own = (
        json.loads((tmp_path / "out" / n).read_text()) for n in (VLLM_FILE.replace("E=8", "E=3"), mock_vllm.FILE)
    )
    assert list(imported) == ["1", "64"]
    assert [own[key]["BLOCK_SIZE_M"] for key in ("4", "5")] == [32, 64]
