"""Winners of the toy op with the finals behind them, and ways to ask a database what it serves."""

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.trial import Trial
from kernelpick.store import Store
from tests.support.toy import TOOLCHAIN, TOY, candidate, promotion, winner


def tune(db, times, channel=None, name="toys", publish=True, spec=TOY, **family):
    """`times` has each block of `rows` with its microseconds at 1 and 8 tokens, or None for a wrong result.

    The first is promoted, whether or not it is the fastest.
    """
    block = next(iter(times))
    promoted = promotion("mi355x", winner(1, 8, us=times[block], block=block), **family)
    with Store(db, channel=channel) as store:
        campaign = store.begin_campaign({"name": name}, "mi355x", TOOLCHAIN, [spec])
        trials = [
            Trial(
                candidate("rows", block=each) if each else candidate("plain"), "rows-1" if each else "plain-1", tokens,
                "ok" if us else "incorrect", samples_us=(us,) if us else (), stage="final", heat=f"run {campaign}",
            )
            for each, us in times.items()
            for tokens in (1, 8)
        ]  # fmt: skip
        store.add_trials(campaign, promoted.subject, trials)
        store.promote(campaign, promoted, {})
        store.end_campaign(campaign, "finished")
        return store.publish(f"campaign {name}").digest if publish else None


def served(db, channel=None, tokens=8, target="mi355x", **family):
    with Store(db, channel=channel) as store:
        live = store.live_snapshot()
    return lookup(live, live.ops.get("toy", TOY), parse_target(target), {"tokens": tokens, "hidden": 1024} | family)


def block(db, channel=None, **family):
    """None where the default answers."""
    choice = served(db, channel, **family)
    return None if choice.match == "default" else choice.config["block"]
