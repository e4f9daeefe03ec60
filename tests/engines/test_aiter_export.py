"""Where our winners go in AITER's tables, and what an export says of them."""

import csv
import itertools
import logging
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest

from kernelpick.core.hardware.target import Target, parse_target
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.imported import rules
from kernelpick.core.snapshot.overrides import Override
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.spec.imported import OPS
from kernelpick.core.spec.op import Default, OpSpec, VariantSpec
from kernelpick.core.values import Candidate, Values
from kernelpick.engines.aiter import delivery, installed
from kernelpick.engines.aiter.delivery import Delivery
from kernelpick.engines.aiter.export import with_winners
from kernelpick.engines.aiter.placement import place, row_of
from kernelpick.engines.aiter.start_up import provide_tables
from kernelpick.engines.aiter.verification import Verified
from kernelpick.engines.vllm.plugin import register
from tests.support import real_aiter
from tests.support.in_process import run, run_json

BLOCKS, A8W8, SHUFFLED = (f"aiter.a8w8_{name}gemm" for name in ("blockscale_", "", "blockscale_bpreshuffle_"))
DEFAULT = Candidate("aiter", Values())
FILE = "a8w8_blockscale_bpreshuffle_tuned_gemm.csv"


def kernel(number, library="ck"):
    return Candidate(library, Values(kernelId=number, splitK=0, kernelName=f"kernel_{number}"))


def promotion(table, *spans, release="r1", **family):
    """A span is its two ends, its candidate, and its tuned sizes."""
    fields = {field.name: field.default for field in OPS[table].fields} | {"N": 384, "K": 256} | family
    subject = Subject(f"{table}_kernels", Values(fields), parse_target("mi355x"), Values())
    return Promotion(subject, [Winner(a, b, c, f"{release}-code", dict.fromkeys(t, 5.0)) for a, b, c, t in spans])


def snapshot_of(*promotions, overrides=()):
    source, specs = promotions[0].winners[0].source, []
    for name in {own.subject.op for own in promotions}:
        variants = {v: VariantSpec(v, source, {}, listed=v != "aiter") for v in ("ck", "asm", "aiter")}
        fields = OPS[name.removesuffix("_kernels")].fields
        specs.append(OpSpec(name, "", fields, variants, [Default("aiter", {})], incumbent="aiter"))
    return Snapshot(specs, promotions, overrides=overrides)


def theirs(own, size, number):
    return replace(row_of(own.subject, size, kernel(number), 1.0), generation=0)


def picks(rows, rule="padded"):
    configs = dict(row.entries[0] for row in rows)
    spans = list(rules.spans(rule, rows[0].family, list(configs)))
    return lambda t: next((configs[key]["kernelId"] for low, high, key in spans if low <= t <= high), None)


@pytest.mark.parametrize("seed", range(20))
def test_aiter_s_padding_follows_any_ranges_over_any_rows(seed):
    draw, table = random.Random(seed), (BLOCKS, A8W8)[seed % 2]
    ends = sorted({0, *draw.sample(range(1, 257), 4), *draw.sample(range(384, 12289, 128), 3)})
    spans = [(low + 1, high, kernel(i), [high]) for i, (low, high) in enumerate(itertools.pairwise(ends))]
    own = promotion(table, *spans, N=draw.choice([384, 8192]))
    before = [theirs(own, size, 99) for size in {*draw.sample(range(1, 600), 20), 16, 512, 8192}]
    placed = place([own], before, lambda table: "r1")
    # Past 256, one table's C++ pads only to powers of two.
    for rule, most in {"padded": ends[-1], OPS[table].rule: ends[-1] if table == BLOCKS else 256}.items():
        pick = picks(placed.rows, rule)
        for low, high, candidate, _ in spans:
            sizes = [t for t in {low, high, *draw.choices(range(low, high + 1), k=20)} if t <= most or t == high]
            assert {pick(t) for t in sizes} <= {candidate.config["kernelId"]}
    assert sorted(row.entries[0][0] for row in placed.tuned) == ends[1:]


def test_one_winner_needs_few_rows():
    placed = place([promotion(BLOCKS, (1, 4096, kernel(1), [1, 4096]))], [], lambda table: "r1")
    assert sorted(row.entries[0][0] for row in placed.rows) == [1, *(2**power for power in range(4, 13))]


def test_where_aiter_s_choice_stands_our_rows_do_not_capture_it_or_the_export_says_so():
    own = promotion(BLOCKS, (33, 40, DEFAULT, [40]), (41, 48, kernel(1), [48]))
    pick = picks(place([own], [theirs(own, 64, 7)], lambda table: "r1").rows)
    assert [pick(tokens) for tokens in (33, 40, 41, 48, 49)] == [7, 7, 1, 1, 7]
    assert "tokens 40 are padded to one of ours" in place([own], [], lambda table: "r1").notes[0]


def test_where_one_row_serves_several_families_ours_is_that_row():
    int8, fp8 = (promotion(A8W8, (16, 16, kernel(1), [16]), q_dtype_w=f"torch.{t}") for t in ("int8", "float8_e4m3fn"))
    files, _ = with_winners(snapshot_of(fp8), [theirs(int8, 16, 7)], None)
    assert [row["kernelId"] for row in csv.DictReader(files["a8w8_tuned_gemm.csv"].splitlines())] == ["7", "1"]
    assert "AITER runs the rows of torch.float8_e4m3fn for any" in with_winners(snapshot_of(fp8, int8), [], None)[1][0]


def test_a_forbidden_winner_and_one_of_another_aiter_are_left_out():
    own = promotion(BLOCKS, (16, 16, kernel(1), [16]))
    ban = Override("forbid", own.subject.op, Target("gfx950"), Values(), kernel(1), "slow", "r1-code")
    assert (
        with_winners(snapshot_of(own), [], None)[0] and not with_winners(snapshot_of(own, overrides=[ban]), [], None)[0]
    )
    placed = place([own], [], lambda table: "r2")
    assert not placed.rows and "tuned with another AITER" in placed.notes[0]


def test_without_aiter_an_export_names_each_variable_and_the_rebuild(tmp_path, db):
    (tmp_path / FILE).write_text(
        "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName\ngfx950,256,1,8,8,ck,1,0,2,k\n"
    )
    run("import", tmp_path / FILE, "--db", db)
    command = "export", "--format", "aiter", "--db", db, "-o"
    found = run_json(*command, tmp_path / "my tables")
    line = f"AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE='{tmp_path / 'my tables' / FILE}'"
    assert line in (tmp_path / "my tables" / "settings.sh").read_text()
    assert "AITER_REBUILD=1" in found["notes"][-1] and "nothing is verified" in found["notes"][-1]
    assert "AITER splits its variables at :" in run(*command, tmp_path / "a:b", status=2).stderr
    assert "where AITER is installed" in run(*command, tmp_path / "out", "--rebuild", status=2).stderr


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """With AITER's files installed, which this process never imports."""
    monkeypatch.syspath_prepend(real_aiter.source())
    monkeypatch.setattr(os, "environ", os.environ | {"AITER_JIT_DIR": str(tmp_path)})
    spans = (1, 16, kernel(1, "asm"), [16]), (17, 32, kernel(2), [32])
    return snapshot_of(promotion(SHUFFLED, *spans, release=installed.release_of(SHUFFLED)))


def kernels_in(text):
    return [row["kernelName"] for row in csv.DictReader(text.splitlines())]


def test_the_user_s_own_table_stays_and_an_earlier_export_s_rows_do_not(tuned, tmp_path, monkeypatch):
    def export(snapshot):
        made = Delivery(with_winners(snapshot, [], None)[0], lambda: snapshot, None, tmp_path)
        for name, text in made.files.items():
            (tmp_path / name).write_text(text)
        return made

    (mine := tmp_path / "mine" / "table.csv").parent.mkdir()
    mine.write_text("cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName\n256,1,16,128,ck,1,0,2,mine\n")
    os.environ[installed.VARIABLES[SHUFFLED]] = str(mine)
    assert kernels_in(export(tuned).files[FILE]) == ["mine", "kernel_1", "kernel_2"]
    os.environ[installed.VARIABLES[SHUFFLED]] = str(tmp_path / FILE)
    (own,) = tuned.promotions
    made = export(snapshot_of(replace(own, winners=own.winners[:1])))
    assert len(names := kernels_in(made.files[FILE])) > 100 and "kernel_1" in names and "kernel_2" not in names
    monkeypatch.setattr(delivery, "verify", lambda *_: Verified("gfx950:256", 0, ["it picks another"], ["module_x"]))
    outcome = made.finish()
    assert outcome.problems == ["it picks another"] and "rebuild module_x first" in outcome.notes[-1]


def test_at_start_up_a_row_counts_once_it_is_built_and_another_node_makes_its_own_files(tuned, tmp_path):
    def start():
        provide_tables(tuned, logging.getLogger("engine"))
        return kernels_in(Path(os.environ[installed.VARIABLES[SHUFFLED]]).read_text())

    binary = tmp_path / "module_gemm_a8w8_blockscale_bpreshuffle.so"
    binary.write_bytes(b"\0kernel_23\0")
    assert "kernel_1" in (names := start()) and "kernel_2" not in names and len(names) > 100
    binary.write_bytes(b"\0kernel_2\0")
    os.environ[installed.VARIABLES[SHUFFLED]] = "/another/node/table.csv"
    assert set(start()) == {*names, "kernel_2"}


@pytest.mark.parametrize(("apply", "is_given"), [("all", True), ("head, AITER", True), ("head", False), ("", False)])
def test_the_plugin_gives_them_when_asked_whatever_vllm_it_finds(tuned, tmp_path, apply, is_given):
    (tmp_path / "snapshot.json").write_text(tuned.to_json())
    os.environ.update(KERNELPICK_SOURCE=str(tmp_path / "snapshot.json"), KERNELPICK_APPLY=apply)
    register()
    assert (installed.VARIABLES[SHUFFLED] in os.environ) == is_given
