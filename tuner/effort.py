"""How hard the tuner tries, and how sure it must be. `docs/measurement.md` gives the reasons."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    # The budget. Past it, the finals of what was already searched get `grace_s`, so that the search is not wasted.
    grace_s: float = 3.0
    stakes_until: float = 0.1
    least_slot_s: float = 5.0  # Better a few families tuned than all rushed.
    kept_for_whole_s: float = 60.0  # For each family of an op with parts, within `kept_for_wholes` of the budget.
    kept_for_wholes: float = 1 / 3
    # Of a family's time. A trial that is under way when the search ends may run to the second mark.
    search_until: float = 0.6
    listed_until: float = 0.5  # Of an engine's own candidates, where ours are searched after them.
    trials_until: float = 0.85
    ranges_until: float = 0.92
    probing_share: float = 0.75  # Of the time for ranges. The rest finds the steps between them.
    # Few of a recording's kernels have much to gain, and only a search shows which. A search goes on until it has
    # measured so many, and for a while after each large gain, within a share of the budget that is left.
    least_searched: int = 32
    large_gain: float = 0.05
    after_large_gain_s: float = 10.0
    most_extra: float = 0.25
    # The share of its time that such a kernel is expected to save: before any of its families is tuned, and at least.
    untried_saving: float = 0.25
    least_saving: float = 0.05

    # The search. Patience is a tenth of a size's candidates, within these. A small space is measured whole.
    patience: tuple[int, int] = (12, 32)
    small_space: int = 64
    gain: float = 0.02
    in_the_running: float = 2.0
    leaders: int = 2
    within_reach: float = 1.25  # Of a library that leads, or of the best variant.

    # A trial. A sample lasts so long that the few microseconds of a replay's own cost are lost in it.
    first_samples: int = 2
    search_samples: int = 5
    search_sample_us: float = 400
    final_sample_us: float = 800
    hopeless: float = 1.5  # First samples this many times the best so far get no more.
    hopeless_if_spilling: float = 1.1
    trial_calls: int = 10  # About what a trial of a slow kernel makes, its checks included.

    # A final takes up to so many, within such a factor of the best quick timing. Those were not taken side by side:
    # one may have been disturbed, and an H100's gap between launches drifts by 0.3 us, 5% of a small kernel.
    finalists: tuple[tuple[int, float], ...] = ((4, 2.0), (10, 1.07))
    close: float = 1.15
    far_behind: float = 8.0  # A default so slow stays out of finals, whose length it would set.
    rounds: int = 25
    probe_rounds: int = 9
    least_rounds: int = 5
    standard_errors: int = 3
    trimmed: float = 0.2
    # A gain counts from `margin`, and no winner is more than `slack` behind the best: at and between the tuned sizes.
    margin: float = 0.015
    slack: float = 0.025
    probe_margin: float = 0.03
    probe_slack: float = 0.06
    least_us: float = 3.0  # A shorter kernel's gains are shares of this, since they are mostly a launch's jitter.

    # What one more range, and one more kernel for an engine to compile, must gain, summed over the tuned sizes.
    range_cost: float = 0.03
    kernel_cost: float = 0.015
    contenders: int = 5  # At a probe, from each of the tuned sizes on either side.
    stray: float = 1.35  # Between two probes, a library's time strays this far from its time at the nearer.
    cliff: float = 1.08  # Where it strays this far past a tiled kernel's time, the two get a final.
    resolution: int = 32  # Bisection stops at a gap of this fraction of the size.
    whole_resolution: int = 8
    # No size can be made between two recorded ones. To span a greater ratio than this takes a large lead at both.
    narrow_recorded_gap: int = 4
    wide_gap_margin: float = 0.15


EFFORT = Effort()
