"""A small op that exists only as data, and winners for it."""

from dataclasses import replace

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.op import Default, OpSpec, Param, VariantSpec
from kernelpick.core.values import Candidate, Values
from kernelpick.store import Store

ROWS = VariantSpec(
    "rows", "rows-1", {"block": Param([64, 128, 256])}, "backend != 'cpu' and hidden % block == 0 and tokens <= 64"
)
TILES = VariantSpec(
    "tiles",
    "tiles-1",
    {"tile": Param([16, 64]), "kpack": Param([1, 2], when="arch == 'gfx942'")},
    "backend != 'cpu' and tile * 2048 <= lds_bytes and tokens * hidden < 2147483648",
)
PLAIN = VariantSpec("plain", "plain-1", {})
TOY = OpSpec(
    "toy",
    "An op for tests.",
    [Field("hidden"), Field("dtype", "bf16", ["bf16", "e4m3fn", "e4m3fnuz"]), Field("fused", False)],
    {variant.name: variant for variant in (ROWS, TILES, PLAIN)},
    [Default("rows", {}, "tokens <= 16"), Default("tiles", {}), Default("plain", {})],
)
TOOLCHAIN = Values(triton="3.6.0", torch="2.11.0")


def candidate(variant, **config):
    return Candidate(variant, Values(config))


def winner(low, high, variant="rows", us=5.0, evidence="measured", **config):
    """Timed at both ends of its range."""
    config = config or ({"block": 128} if variant == "rows" else {})
    return Winner(low, high, candidate(variant, **config), f"{variant}-1", {low: us, high: us}, evidence)


def subject(target="mi355x", toolchain=TOOLCHAIN, **family):
    return Subject("toy", TOY.family({"hidden": 1024} | family), parse_target(target), Values(toolchain))


def promotion(target, *winners, barred=(), **details):
    return Promotion(subject(target, **details), list(winners), [(c, f"{c.variant}-1") for c in barred])


def snapshot(*promotions, compiled=()):
    return Snapshot([TOY], promotions, compiled)


def with_variant(variant, **changes):
    """The op after an edit to one variant."""
    return replace(TOY, variants={**TOY.variants, variant.name: replace(variant, **changes)})


def without_variant(name):
    variants = {other: variant for other, variant in TOY.variants.items() if other != name}
    return replace(TOY, variants=variants, defaults=[d for d in TOY.defaults if d.variant != name])


def begin(store, spec=TOY):
    return store.begin_campaign({"name": "toys"}, "mi355x", TOOLCHAIN, [spec])


def record(db, *promotions, publish=True):
    """Does to a database what a campaign would. Returns the live digest."""
    with Store(db) as store:
        campaign = begin(store)
        for each in promotions:
            store.promote(campaign, each, {})
        store.end_campaign(campaign, "finished")
        return store.publish("a test").digest if publish else store.live_digest()
