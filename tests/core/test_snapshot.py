import json
from dataclasses import replace

import pytest

from kernelpick.core import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.core.snapshot.winners import CompiledDefault
from kernelpick.core.values import Values
from tests.support.toy import TOY, candidate, promotion, snapshot, winner

PROMOTIONS = [
    promotion("h100", winner(1, 2**33, "plain", evidence="imported")),
    promotion("mi355x", winner(1, 8), winner(9, 64, "tiles", tile=64), barred=[candidate("rows", block=64)]),
    promotion("mi355x", winner(1, 8), hidden=2048),
]
COMPILED = [CompiledDefault("toy", "gfx942", candidate("rows", block=64), "rows-1")]
WHOLE = snapshot(*PROMOTIONS, compiled=COMPILED)


def reread(text):
    return Snapshot.from_json(text, "tuned.json")


def ask(held, target):
    return lookup(held, TOY, parse_target(target), {"tokens": 1, "hidden": 1024})


@pytest.mark.parametrize("indent", [None, 2])
def test_a_document_holds_everything(indent):
    back = reread(WHOLE.to_json(indent=indent))
    assert sorted(back.promotions, key=repr) == sorted(PROMOTIONS, key=repr)
    assert back.compiled == set(COMPILED)
    assert Snapshot(back.ops.values(), back.promotions, back.compiled).to_json() == WHOLE.to_json()


def test_the_digest_follows_the_content_and_not_its_order():
    reordered = replace(TOY, variants=dict(reversed(TOY.variants.items())))
    assert Snapshot([reordered], PROMOTIONS[::-1], COMPILED).digest == WHOLE.digest
    slower = promotion("mi355x", winner(1, 8, us=5.01), hidden=2048)
    others = [snapshot(*PROMOTIONS), snapshot(*PROMOTIONS[:2], slower, compiled=COMPILED), WHOLE]
    assert len({other.digest for other in others}) == 3


def test_one_architectures_part_keeps_the_name_and_refuses_to_answer_for_others():
    part = reread(WHOLE.to_json("gfx950"))
    assert {p.subject.target.arch for p in part.promotions} == {"gfx950"}
    assert ask(part, "mi355x") == ask(WHOLE, "mi355x")
    assert reread(part.to_json()).digest == WHOLE.digest
    with pytest.raises(InputError, match="no sm_90 part"):
        ask(part, "h100")


def test_a_promotion_from_before_a_field_existed_still_answers_and_keeps_its_place():
    old = promotion("mi355x", winner(1, 8, block=256))
    old = replace(old, subject=replace(old.subject, family=Values(hidden=1024)))
    held = snapshot(old, promotion("mi355x", winner(1, 8)))
    assert ask(held, "mi355x").config == {"block": 256}
    assert ask(reread(held.to_json()), "mi355x") == ask(held, "mi355x")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "kernelpick export"),
        (WHOLE.to_json()[:-40], "kernelpick export"),
        (b"SQLite format 3\0\xff\xfe", "kernelpick export"),
        ("[]", "kernelpick export"),
        ('{"format": 1}', "kernelpick export"),
        ("[" * 100_000, "kernelpick export"),
        (WHOLE.to_json().replace("5.0", "4.0"), "edited or damaged"),
        (json.dumps(json.loads(WHOLE.to_json()) | {"format": 2}), "format 2.*Upgrade kernelpick"),
        (snapshot(promotion("h100", winner(1, 8), winner(8, 9))).to_json(), "bad winner at tokens 8 to 9"),
        (snapshot(promotion("h100", winner(1, 8, evidence="compiled"))).to_json(), "bad winner"),
    ],
    ids=["empty", "cut", "binary", "list", "bare", "deep", "edited", "newer", "overlap", "never run"],
)
def test_a_bad_document_is_refused(text, message):
    with pytest.raises(InputError, match=f"^tuned.json .*{message}"):
        reread(text)


def test_the_shipped_snapshot_reads_back_and_its_winners_fit_its_ops():
    assert "router_projection" in shipped().ops
    assert reread(shipped().to_json()).digest == shipped().digest
    assert [orphan for spec in shipped().ops.values() for orphan in shipped().orphans(spec)] == []


def test_a_large_snapshot_is_cut_so_that_a_change_touches_one_part():
    many = [promotion(target, winner(1, 8), hidden=128 * n) for n in range(1, 600) for target in ("mi355x", "h100")]
    large, changed = snapshot(*many), snapshot(promotion("mi355x", winner(1, 9), hidden=128), *many)
    parts, others = large.parts(), changed.parts()
    assert len(parts) > 10 and len([name for name in parts if parts[name] != others[name]]) == 1
    assert snapshot(*many[::-1]).digest == large.digest
    part = reread(large.to_json("gfx950"))
    assert (len(part.promotions), ask(part, "mi355x")) == (599, ask(large, "mi355x"))
    assert reread(part.to_json()).digest == large.digest
    with pytest.raises(InputError, match="no sm_90 part"):
        ask(part, "h100")
    uncut = Snapshot([TOY], many, prefixes=[""]).to_json()
    assert reread(uncut).to_json() == uncut != large.to_json()
