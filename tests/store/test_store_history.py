# ruff: noqa: F811 - the fixtures are imported.
from dataclasses import replace

import pytest

from kernelpick.core import InputError
from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.store import Store, composing, documents, history, standing
from tests.support.postgres import any_db  # noqa: F401
from tests.support.toy import ROWS, begin, promotion, record, subject, winner, with_variant

GOOD, BAD, WORSE = (promotion("mi355x", winner(1, 8, block=block)) for block in (64, 128, 256))
OTHER = promotion("mi355x", winner(1, 8), hidden=2048)


@pytest.fixture
def store(any_db):
    with Store(any_db) as store:
        yield store


def tune(store, *promotions):
    campaign = begin(store)
    for each in promotions:
        store.promote(campaign, each, {})
    return store.publish("a test").digest


def roll(store, digest=None):
    """The digest that is then live, which publishing must leave so."""
    live = store.rollback(digest)[1].digest
    assert store.live_snapshot().digest == store.publish("again").digest == live
    return live


def test_a_rollback_stays_until_that_family_is_promoted_again(store):
    first, second = tune(store, GOOD), tune(store, BAD)
    assert store.held_back() == set()
    assert roll(store) == first
    assert [(entry.kind, entry.digest) for entry in store.history()] == [
        ("shipped", shipped().digest),
        ("publish", first),
        ("publish", second),
        ("rollback", first),
    ]
    tune(store, OTHER)
    assert [p for p in store.live_snapshot().promotions if p.subject.op == "toy"] == [GOOD, OTHER]
    assert (store.promotion(subject()), store.held_back()) == (GOOD, {subject()})
    tune(store, BAD)
    assert store.live_snapshot().promotions_of("toy", subject().family) == [BAD]
    assert store.held_back() == set()


def test_rollbacks_go_further_back_and_a_digest_goes_forward(store):
    first, second, third = tune(store, GOOD), tune(store, BAD, OTHER), tune(store, WORSE)
    assert [roll(store), roll(store), roll(store)] == [second, first, shipped().digest]
    assert (store.promotion(subject()), store.held_back()) == (None, {subject(), OTHER.subject})
    with pytest.raises(InputError, match="nothing came before"):
        store.rollback()
    assert roll(store, third[:8].upper()) == third
    assert (store.promotion(subject()), store.held_back()) == (WORSE, set())
    entries = store.history()
    assert roll(store, third) == third and store.history() == entries
    assert [roll(store, first), roll(store, third), roll(store)] == [first, third, first]


def test_a_rollback_never_returns_to_what_was_rolled_back(store):
    first = tune(store, GOOD)
    tune(store, BAD)
    roll(store)
    tune(store, OTHER)
    assert [roll(store), roll(store)] == [first, shipped().digest]


def test_unpublished_work_goes_only_where_it_builds_on_what_is_rolled_back(store):
    first = tune(store, GOOD)
    tune(store, BAD)
    for each in (WORSE, OTHER):
        store.promote(1, each, {})
    assert store.rollback()[1].digest == first
    assert (store.promotion(subject()), store.promotion(OTHER.subject)) == (GOOD, OTHER)


def test_the_order_of_preference_among_toolchains_is_restored(store):
    first = tune(store, GOOD, promotion("mi355x", winner(1, 8), toolchain={"triton": "3.9.0"}))
    assert tune(store, GOOD) != first
    assert roll(store) == first


def test_an_ops_description_goes_back_too_and_returns_with_a_run_that_needs_it(store):
    first = tune(store, GOOD)
    campaign = begin(store, with_variant(ROWS, source="rows-2"))
    edited = [replace(winner(1, 8), source="rows-2")]
    store.promote(campaign, promotion("mi355x", *edited), {})
    store.publish("edited")
    assert roll(store) == first
    store.promote(campaign, replace(OTHER, winners=edited), {})
    late = store.publish("the run goes on")
    assert late.ops["toy"].variants["rows"].source == "rows-2"
    assert [roll(store), roll(store, late.digest)] == [first, late.digest]


def test_the_shipped_snapshot_can_be_restored_after_an_upgrade(store, monkeypatch):
    tune(store, GOOD)
    for module in (composing, documents, history, standing):
        monkeypatch.setattr(module, "shipped", lambda: Snapshot(shipped().ops.values()))
    store.rollback()
    assert store.live_snapshot().to_json() == shipped().to_json()


def test_replicas_agree(any_db, tmp_path):
    elsewhere = promotion("h100", winner(1, 8))
    record(any_db, BAD)
    assert record(any_db, OTHER, GOOD, elsewhere) == record(tmp_path / "replica.db", elsewhere, GOOD, OTHER)


@pytest.mark.parametrize(
    ("prefix", "message"), [("ab", "not a digest"), ("live", "not a digest"), ("ffff", "no snapshot"), ("abcd", "more")]
)
def test_a_digest_must_name_one_snapshot(prefix, message):
    entries = [history.Publication(n, "abcd" + str(n) * 60, "publish", "", None, None) for n in (1, 2)]
    assert history.find(entries, "abcd1") == entries[0]
    with pytest.raises(InputError, match=message):
        history.find(entries, prefix)
