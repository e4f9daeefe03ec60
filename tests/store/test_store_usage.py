# ruff: noqa: F811 - the fixtures are imported.
from datetime import timedelta

from kernelpick.core.usage.counts import MAX_COUNT, Usage
from kernelpick.core.values import Values
from kernelpick.store import Store, tables, usage
from tests.support.postgres import any_db  # noqa: F401
from tests.support.toy import TOOLCHAIN


def used(tokens, hits=0, misses=0, target="mi355x", toolchain=TOOLCHAIN):
    return Usage("toy", target, toolchain, Values(tokens=tokens, fused=False), hits, misses)


def test_counts_add_up_by_key_and_saturate(any_db):
    others = [used(1, 0, 2, target="h100"), used(1, 0, 1, toolchain=Values())]
    with Store(any_db) as store:
        assert store.add_usage([]) == store.add_usage([used(1, 1, 2), used(1, 3, 4), used(2, 2**70), *others]) == 0
        store.add_usage([used(1, 10, 20), used(2, MAX_COUNT)])
        assert store.usage() == [used(1, 14, 26), *others, used(2, MAX_COUNT)]
        assert store.usage("h100") == others[:1]


def test_idle_keys_make_room_first_and_then_rare_ones(any_db, monkeypatch):
    monkeypatch.setattr(usage, "MAX_STORED", 3)
    start = tables.now()
    with Store(any_db) as store:

        def add(day, *usages):
            monkeypatch.setattr(tables, "now", lambda: start + timedelta(days=day))
            return store.add_usage(usages), sorted(each.shape["tokens"] for each in store.usage())

        assert add(0, used(1, 1000)) == (0, [1])
        assert add(30, used(2, 100)) == (0, [1, 2])
        assert add(31, used(3, 5), used(4, 0, 6)) == (1, [2, 3, 4])
        assert add(32, used(5, 1)) == (1, [2, 4, 5])
        assert add(33, *(used(n, n) for n in range(10, 15))) == (5, [12, 13, 14])
