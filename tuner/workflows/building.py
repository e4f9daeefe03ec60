"""An engine's kernels, built before a campaign's budget starts."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from kernelpick.core.values import Candidate, Values
from kernelpick.tuner.campaign.plan import FamilyPlan
from kernelpick.tuner.child.jobs import FirstCallJob
from kernelpick.tuner.executors.process import ChildLost, SetupError
from kernelpick.tuner.executors.runner import Runner

_log = logging.getLogger("kernelpick")


def build_listed(runner: Runner, plans: Sequence[FamilyPlan], show: Callable[[str], None]) -> None:
    """Calls each listed variant and its incumbent, once for the families that differ only in their sizes."""
    done = set()
    for plan in (plan for plan in plans if plan.spec.listed):
        spec, shape = plan.spec, plan.shape(plan.sizes[0])
        kinds = Values({field.name: plan.family[field.name] for field in spec.fields if field.kind != "size"})
        for name in filter(None, [*(name for name in spec.listed if name in plan.variants), spec.incumbent]):
            first = Candidate(name, Values())
            if (spec.name, kinds, name) in done or spec.objection(first, shape, runner.machine.target):
                continue
            show(f"preparing {name} for {plan}")
            try:
                for candidate in runner.listed(spec.name, name, shape)[:1] if name in spec.listed else [first]:
                    done.add((spec.name, kinds, name))
                    runner.prepare(FirstCallJob(spec.name, shape, candidate))
            except (ChildLost, SetupError) as error:  # The family meets the same failure, and reports it.
                _log.info("%s: %s could not be prepared: %s", plan, name, error)
