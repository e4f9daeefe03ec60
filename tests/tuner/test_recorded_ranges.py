"""Winners of a recorded launch, which can be timed only at the sizes that were recorded."""

from dataclasses import replace

from kernelpick.core.spec.op import Default, Param, VariantSpec
from kernelpick.store import Store
from tests.support.simulated import Device, tiled_op


def recorded_op(variant, recording="first"):
    variants = {
        "stock": VariantSpec("stock", "v1", {}, compiles=True),
        variant: VariantSpec(variant, "v1", {"tile": Param([16, 64])}, compiles=True),
    }
    launch = {"recording": recording}
    return replace(tiled_op(), variants=variants, defaults=[Default("stock", {})], incumbent="stock", launch=launch)


def large_tiles_win(config, shape):
    return {None: 100, 16: 120, 64: 50 if shape["tokens"] > 20 else 150}[config.get("tile")]


def ranges(db, device, sizes):
    device.tune(db, sizes)
    assert {tokens for _, tokens in (*device.trials, *device.finals)} <= set(sizes)
    with Store(db) as store:
        (promotion,) = (p for p in store.live_snapshot().promotions if p.subject.op == "tiled")
    return [(w.low, w.high) for w in promotion.winners if w.candidate.variant != "stock"]


def test_a_range_spans_only_narrow_gaps_that_were_won_at_both_ends(db):
    device = Device(recorded_op("against_stock"), large_tiles_win)
    assert ranges(db, device, [16, 32, 128, 1024, 2048]) == [(32, 128), (1024, 2048)]


def test_other_tiles_span_a_gap_only_after_an_odd_size(db):
    op = recorded_op("against_stock.tiles")
    assert ranges(db, Device(op, large_tiles_win), [32, 128]) == [(32, 32), (128, 128)]
    assert ranges(db, Device(op, large_tiles_win), [32, 128, 999]) == [(32, 128), (999, 999)]


def test_another_recordings_times_are_not_reused(db):
    counts = []
    for recording in ("first", "first", "second"):
        (device := Device(recorded_op("against_stock", recording), large_tiles_win)).tune(db, [32])
        counts.append(len(device.trials))
    assert counts == [3, 0, 3]
