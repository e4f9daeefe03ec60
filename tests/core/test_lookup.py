import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelpick.core import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.winners import CompiledDefault
from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.op import Default, Param, find_op
from tests.support.toy import ROWS, TILES, TOY, candidate, promotion, snapshot, winner, with_variant, without_variant

WINNERS = winner(2, 8), winner(32, 128, "tiles", us=9.0, tile=64)
TUNED = snapshot(promotion("mi355x", *WINNERS))


def ask(held, tokens, target="mi355x", spec=TOY, toolchain=(), notes=None, **family):
    shape = {"tokens": tokens, "hidden": 1024} | family
    return lookup(held, spec, parse_target(target), shape, dict(toolchain), notes)


def explain(*arguments, **options):
    notes = []
    assert ask(*arguments, notes=notes, **options) == ask(*arguments, **options)
    return "\n".join(notes)


@pytest.mark.parametrize(
    ("tokens", "match", "config", "latency_us"),
    [
        (2, "exact", {"block": 128}, 5.0),
        (128, "exact", {"tile": 64}, 9.0),
        (5, "range", {"block": 128}, None),
        (0, "near", {"block": 128}, None),
        (15, "near", {"block": 128}, None),
        (16, "near", {"tile": 64}, None),
        (100_000, "near", {"tile": 64}, None),
        (2**21, "default", {}, None),  # Past the 32-bit offsets of `tiles`.
    ],
)
def test_each_size_is_labelled(tokens, match, config, latency_us):
    choice = ask(TUNED, tokens)
    assert (choice.match, choice.config, choice.latency_us) == (match, config, latency_us)
    assert choice.evidence == ("none" if match == "default" else "measured")
    assert (choice.op, choice.target, choice.snapshot, choice.stale) == ("toy", "mi355x", TUNED.digest, False)


def test_a_winner_is_not_stretched_to_where_the_defaults_change_kernel():
    held = snapshot(promotion("mi355x", winner(1, 8)))
    assert (ask(held, 40).match, ask(held, 40).variant) == ("default", "tiles")
    assert "too far from tokens=40" in explain(held, 40)


@pytest.mark.parametrize("change", [{"hidden": 2048}, {"dtype": "e4m3fnuz"}, {"fused": True}])
def test_families_share_nothing(change):
    held = snapshot(promotion("mi355x", *WINNERS, dtype="e4m3fn"))
    assert ask(held, 2, dtype="e4m3fn").match == "exact"
    assert ask(held, 2, **{"dtype": "e4m3fn"} | change).match == "default"
    assert f"another family than {next(iter(change))}=" in explain(held, 2, **{"dtype": "e4m3fn"} | change)


@pytest.mark.parametrize(
    ("owner", "asker", "gap"),
    [
        ("mi355x", "mi350x", "product mi355x, not mi350x"),
        ("mi355x", "gfx950:256", "product mi355x, not unknown"),
        ("mi355x", "mi355x:32", "256 compute units, not 32"),
        ("mi300x:38", "mi300x", "38 compute units, not 304"),
        ("mi308x", "gfx942", "80 compute units, not 304"),
        ("gfx950", "mi355x", "product unknown, not mi355x"),
        ("gfx90a", "gfx90a:104", "unknown compute units, not 104"),
    ],
)
def test_a_borrowed_winner_says_whose_it_is_and_gives_no_time(owner, asker, gap):
    choice = ask(snapshot(promotion(owner, winner(2, 8))), 2, asker)
    assert (choice.match, choice.target, choice.latency_us) == ("near", owner, None)
    assert f"borrowed from {owner} ({gap})" in choice.reason


def test_each_device_gets_its_own_winner_and_a_stranger_the_closest():
    owners = ["mi308x", "mi300x:38", "mi325x", "mi300x"]
    held = snapshot(*(promotion(owner, winner(2, 8, us=us)) for us, owner in enumerate(owners, 1)))
    assert [ask(held, 2, owner).latency_us for owner in owners] == [1, 2, 3, 4]
    assert ask(held, 2, "mi300x:76").target == "mi308x"
    assert "on mi308x is for another device: 80 compute units, not 304" in explain(held, 2, "mi300x")


def test_a_bare_architecture_is_a_whole_gpu_and_the_choice_says_which():
    promotions = [promotion(owner, winner(2, 8)) for owner in ("mi308x", "mi325x", "mi300x")]
    for held in (snapshot(*promotions), snapshot(*promotions[::-1])):
        assert (ask(held, 2, "gfx942").match, ask(held, 2, "gfx942").target) == ("exact", "mi300x")


def test_winners_for_a_bare_architecture_count_as_a_whole_gpus():
    held = snapshot(promotion("mi355x:32", winner(2, 8)), promotion("gfx950", winner(2, 8, evidence="imported")))
    assert (ask(held, 2).target, ask(held, 2).evidence) == ("gfx950", "imported")
    held = snapshot(promotion("mi355x", winner(1, 1)), promotion("gfx950", winner(2, 8)))
    assert ask(held, 2, "gfx950").match == "exact"


def test_nothing_is_borrowed_from_another_architecture():
    assert ask(TUNED, 2, "mi300x").match == "default"
    assert "architecture gfx950, not gfx942" in explain(TUNED, 2, "mi300x")


def test_a_default_has_only_the_targets_parameters():
    configs = [ask(snapshot(), 99, target).config for target in ("gfx942", "gfx950", "sm_75", "cpu")]
    assert configs == [{"tile": 16, "kpack": 1}, {"tile": 16}, {"tile": 16}, {}]
    assert "variant rows needs hidden % block == 0 (block=64, hidden=1000)" in explain(snapshot(), 1, hidden=1000)


def test_a_default_is_compiled_only_for_that_architecture_and_source():
    held = snapshot(compiled=[CompiledDefault("toy", "gfx950", candidate("rows", block=64), "rows-1")])
    assert (ask(held, 1).match, ask(held, 1).evidence, ask(held, 1).latency_us) == ("default", "compiled", None)
    assert ask(held, 1, "gfx942").evidence == "none"
    assert ask(held, 1, spec=with_variant(ROWS, source="rows-2")).evidence == "none"


def test_stale_says_why():
    assert not ask(TUNED, 2, toolchain={"triton": "3.6.0", "rocm": "7.2"}).stale
    upgraded = ask(TUNED, 2, toolchain={"triton": "3.9.0"})
    assert upgraded.stale and "measured with triton 3.6.0, not 3.9.0" in upgraded.reason
    edited = with_variant(ROWS, source="rows-2")
    assert ask(TUNED, 2, spec=edited).stale and "source has changed" in ask(TUNED, 2, spec=edited).reason
    assert not ask(TUNED, 32, spec=edited).stale


def test_each_toolchain_keeps_its_winners():
    held = snapshot(promotion("mi355x", winner(2, 8, block=256), toolchain={"triton": "3.9.0"}), *TUNED.promotions)
    choices = [ask(held, 2, toolchain=asked) for asked in ({"triton": "3.6.0"}, {"triton": "3.9.0"}, {})]
    assert [(c.config["block"], c.stale) for c in choices] == [(128, False), (256, False), (256, False)]
    assert "is stale: measured with triton 3.9.0" in explain(held, 2, toolchain={"triton": "3.6.0"})


def test_what_proved_unsafe_is_served_neither_as_a_winner_nor_as_a_default():
    unsafe = [candidate("rows", block=128), candidate("rows", block=64)]
    held = snapshot(promotion("mi350x", barred=unsafe), promotion("mi355x", winner(2, 8)))
    assert (ask(held, 2).match, ask(held, 2).variant) == ("default", "tiles")
    assert explain(held, 2).count("gave a wrong result") == 2
    assert ask(held, 2, hidden=2048).variant == "rows"
    assert ask(held, 2, spec=with_variant(ROWS, source="mended")).variant == "rows"


def test_the_last_default_answers_even_when_barred_and_says_so():
    choice = ask(snapshot(promotion("cpu", barred=[candidate("plain")])), 1, "cpu")
    assert (choice.variant, choice.evidence) == ("plain", "none") and "gave a wrong result" in choice.reason


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (without_variant("rows"), "names a variant that has gone"),
        (with_variant(ROWS, params={**ROWS.params, "warps": Param([4])}), "now takes ['block', 'warps']"),
        (with_variant(ROWS, params={}, supports="True"), "now takes []"),
        (with_variant(ROWS, params={"block": Param([64])}), "block=128, which the variant does not offer"),
    ],
    ids=["variant gone", "parameter added", "parameter dropped", "value dropped"],
)
def test_a_winner_that_outlived_its_kernel_is_skipped_and_the_rest_serve(spec, cause):
    assert ask(TUNED, 2, spec=spec).config != {"block": 128}
    assert cause in explain(TUNED, 2, spec=spec)
    assert ask(TUNED, 32, spec=spec).match == "exact"
    [orphan] = TUNED.orphans(spec)
    assert cause in orphan


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"tokens": -1}, "tokens must be a whole number from 0 to .*, got -1"),
        ({"tokens": True}, "got True"),
        ({"tokens": 1.0}, r"got 1\.0"),
        ({"tokens": np.ones(2)}, "tokens must be a whole number"),
        ({"hidden": 10**5000}, "over 38 digits"),
        ({"hiden": 8}, "Did you mean 'hidden'"),
        ({"dtype": "fp8"}, "one of bf16, e4m3fn, e4m3fnuz, got 'fp8'"),
        ({"fused": 1}, "true or false, got 1"),
    ],
)
def test_a_bad_shape_is_refused(shape, message):
    with pytest.raises(InputError, match=message):
        ask(TUNED, **{"tokens": 1} | shape)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"defaults": []}, "needs a default"),
        ({"defaults": [Default("row", {})]}, "Did you mean 'rows'"),
        ({"defaults": [Default("rows", {"block": 3})]}, "block=3 is not in rows's space"),
        ({"defaults": [Default("rows", {}, "token < 3")]}, "Did you mean 'tokens'"),
        ({"fields": [Field("hidden"), Field("target")]}, "'target' is taken"),
        ({"name": "my op"}, "must be letters"),
    ],
)
def test_a_bad_op_description_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        replace(TOY, **changes)


OWNERS = ["mi300x", "mi325x", "mi300x:38", "mi355x", "gfx950", "gfx950:128", "h100"]
CANDIDATES = [("rows", {"block": block}) for block in (64, 256, 512)] + [
    ("tiles", {"tile": 64}), ("tiles", {"tile": 16, "kpack": 2}), ("tiles", {"tile": 64, "kpack": 1}),
    ("plain", {}), ("gone", {}),
]  # fmt: skip
sizes = st.sampled_from([1, 2, 3, 8, 16, 17, 64, 65, 512])


@st.composite
def promotions(draw):
    edges = sorted(draw(st.sets(sizes, min_size=2, max_size=6)))
    winners = []
    for low, high in zip(edges[::2], edges[1::2], strict=False):
        variant, config = draw(st.sampled_from(CANDIDATES))
        winners.append(winner(low, high, variant, us=draw(st.integers(1, 999)), **config))
    return promotion(draw(st.sampled_from(OWNERS)), *winners, hidden=384)


def is_legal(choice, tokens, target):
    """The toy's rules, written out again."""
    if choice.variant == "rows":
        return target.arch != "cpu" and choice.config == {"block": 64} and tokens <= 64
    if choice.variant == "tiles":
        fits = choice.config["tile"] == 16 or target.arch in ("gfx950", "sm_90")
        has_its_options = ("kpack" in choice.config) == (target.arch == "gfx942")
        return target.arch != "cpu" and fits and has_its_options and tokens * 384 < 2**31
    return (choice.variant, choice.config) == ("plain", {})


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.lists(promotions(), max_size=5, unique_by=lambda p: p.subject),
    st.lists(sizes | st.integers(0, 2**40), min_size=1, max_size=4),
)
def test_every_answer_is_legal_rightly_labelled_and_independent_of_row_order(rows, asked):
    held = snapshot(*rows)
    reread = Snapshot.from_json(snapshot(*rows[::-1]).to_json(), "a test")
    for name in [*OWNERS, "gfx942", "gfx1201", "cpu"]:
        target = parse_target(name)
        for tokens in asked:
            choice = ask(held, tokens, name, hidden=384)
            assert choice == ask(reread, tokens, name, hidden=384, notes=[])
            assert is_legal(choice, tokens, target)
            owner = parse_target(choice.target)
            assert owner.arch == target.arch
            if choice.match == "default":
                assert (choice.evidence, choice.latency_us, owner) == ("none", None, target)
                continue
            chosen = candidate(choice.variant, **choice.config)
            won = [w for p in rows if p.subject.target == owner for w in p.winners if w.candidate == chosen]
            assert won
            is_own = owner == target or (target.units is None and owner.facts["units"] == target.facts["units"])
            covering = [w for w in won if is_own and w.low <= tokens <= w.high]
            latency_us = covering[0].latency_us.get(tokens) if covering else None
            assert choice.latency_us == latency_us
            assert choice.match == ("exact" if latency_us else "range" if covering else "near")


def test_a_compiled_winner_is_not_stretched_up_where_a_library_is_the_default():
    spec = replace(with_variant(TILES, compiles=True), defaults=[Default("plain", {})])
    tuned = snapshot(promotion("mi355x", winner(32, 64, "tiles", tile=16)))
    choices = [lookup(tuned, spec, parse_target("mi355x"), {"tokens": t, "hidden": 1024}) for t in (31, 64, 65)]
    assert [(c.match, c.variant) for c in choices] == [("near", "tiles"), ("exact", "tiles"), ("default", "plain")]


ENGINES = replace(TOY, defaults=[Default("plain", {})], incumbent="plain")


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"tokens": 9}, "does not cover tokens=9"),
        ({"target": "mi350x"}, "is for another device: product mi355x, not mi350x"),
        ({"toolchain": {"triton": "3.7.0"}}, "is stale: measured with triton 3.6.0, not 3.7.0"),
        (
            {"spec": replace(ENGINES, variants=with_variant(ROWS, source="rows-2").variants)},
            "is stale: rows's source",
        ),
    ],
)
def test_an_incumbent_gives_way_only_to_a_winner_for_this_very_lookup(asked, cause):
    assert [ask(TUNED, tokens, spec=ENGINES).match for tokens in (2, 5, 32)] == ["exact", "range", "exact"]
    asked = {"tokens": 5, "spec": ENGINES} | asked
    choice = ask(TUNED, **asked)
    assert (choice.variant, choice.match, choice.stale) == ("plain", "default", False)
    assert f"a winner was refused, since it {cause}" in choice.reason
    assert cause in explain(TUNED, **asked)


def test_an_incumbent_and_parts_travel_in_the_snapshot_only_when_set():
    assert not {"incumbent", "parts"} & TOY.to_dict().keys()
    read = Snapshot.from_json(Snapshot([replace(ENGINES, parts=["gemm"])]).to_json(), "a test").ops["toy"]
    assert (read.incumbent, read.parts) == ("plain", ("gemm",))
    with pytest.raises(InputError, match="the incumbent plain must be its only default"):
        replace(TOY, incumbent="plain")
    with pytest.raises(InputError, match="parts must list the names of other ops"):
        replace(TOY, parts="gemm")


@pytest.mark.parametrize(
    ("asked", "served"),
    [("3.11.0", "3.10.0"), ("3.9.0", "3.7.1"), ("3.7.1+git1", "3.7.1"), ("3.7.0", "3.6.0"), ("3.5.0", "3.6.0")],
)
def test_a_stale_winner_is_that_of_the_nearest_older_toolchain(asked, served):
    for versions in itertools.permutations(["3.6.0", "3.7.1", "3.10.0"]):
        held = snapshot(*(promotion("mi355x", winner(2, 8), toolchain={"triton": version}) for version in versions))
        choice = ask(held, 2, toolchain={"triton": asked})
        assert choice.stale and f"measured with triton {served}, not {asked}" in choice.reason


def test_a_winner_or_a_bar_under_the_released_hash_holds_while_that_is_the_same():
    upgraded, edited = (with_variant(ROWS, source="new.hash", former=former) for former in ("rows-1", "rows-2"))
    upgraded = Snapshot.from_json(Snapshot([upgraded]).to_json(), "a test").ops["toy"]
    assert (ask(TUNED, 2, spec=upgraded).stale, ask(TUNED, 2, spec=edited).stale) == (False, True)
    barred = snapshot(promotion("mi355x", barred=[candidate("rows", block=64)]))
    assert [ask(barred, 2, spec=spec).variant for spec in (upgraded, edited)] == ["tiles", "rows"]


def test_an_op_of_an_installed_entry_point_is_not_taken_for_a_typing_error():
    with pytest.raises(InputError, match="it is tuned where its engine is installed"):
        find_op({}, "vllm.triton_moe")
