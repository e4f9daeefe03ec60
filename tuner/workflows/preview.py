"""The work that a campaign has ahead of it, worked out without doing any."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from kernelpick.core.snapshot.document import shipped
from kernelpick.core.snapshot.winners import Subject
from kernelpick.core.values import Candidate
from kernelpick.store import Store
from kernelpick.store.opening import open_store
from kernelpick.tuner.campaign.definition import Campaign
from kernelpick.tuner.campaign.plan import FamilyPlan, plan_families
from kernelpick.tuner.executors.opening import open_fleet
from kernelpick.tuner.executors.process import ShapeDeclined
from kernelpick.tuner.executors.runner import Runner
from kernelpick.tuner.family.ledger import Ledger, timing_of
from kernelpick.tuner.family.peers import installed_only
from kernelpick.tuner.search.hints import gather_hints
from kernelpick.tuner.search.listed import ListedSpace
from kernelpick.tuner.search.space import FamilySpace, warn_if_empty


def _lists(runner: Runner, plan: FamilyPlan) -> dict[int, list[Candidate]]:
    names = [name for name in plan.spec.listed if name in plan.variants]
    lists: dict[int, list[Candidate]] = {tokens: [] for tokens in plan.sizes if names}
    for tokens, name in itertools.product(lists, names):
        with contextlib.suppress(ShapeDeclined):
            lists[tokens] += runner.listed(plan.spec.name, name, plan.shape(tokens))
    return lists


def preview(
    campaign: Campaign,
    db: str,
    modules: Sequence[str],
    devices: str | None,
    retry_failed: bool,
    ray: str | None = None,
    channel: str | None = None,
    server: str | None = None,
) -> dict[str, Any]:
    """For each size: its candidates, how many are measured or known to fail, and how many are new."""
    with open_fleet(modules, devices, ray, campaign.timeout_s) as fleet:
        machines = fleet.machines
        plans = [
            (
                machine,
                installed_only(plan, plan.spec, machine.target),
                _lists(fleet.workers_of(machine)[0].runner, plan),
            )
            for machine in machines
            for plan in plan_families(campaign, machine.ops, machine.target)
        ]
    families = []
    found = open_store(None, channel, server, dry_run=True) if server else Store.if_present(db, channel)
    with found or contextlib.nullcontext() as store:
        served = store.compose() if store else shipped()
        for machine, plan, lists in plans:
            subject = Subject(plan.spec.name, plan.family, machine.target, machine.toolchain)
            ledger = Ledger(store, subject, plan.spec, timing_of(plan, machine, served), retry_failed)
            space = ListedSpace(lists) if lists else FamilySpace(plan, machine.target, campaign.seed)
            if isinstance(space, FamilySpace):
                warn_if_empty(plan, space, machine.target)
            out = {*ledger.failures, *(candidate for candidate, build in ledger.builds.items() if build.status != "ok")}
            hints, sizes = gather_hints(plan, subject, space, store, served), []
            for tokens in plan.sizes:
                rows = space.at(tokens)
                candidates = set(map(space.candidate, rows.rows))
                measured, failed = len((candidates - out) & ledger.timed[tokens].keys()), len(candidates & out)
                failed += sum((candidate, tokens) in ledger.excluded for candidate in candidates - out)
                counts = {
                    "candidates": len(candidates),
                    "measured": measured,
                    "failed": failed,
                    "new": len(candidates) - measured - failed,
                }
                sizes.append(
                    {
                        "tokens": tokens,
                        **counts,
                        "sampled": not rows.is_whole,
                        "warm_starts": len(hints[tokens]) * campaign.warm_start,
                    }
                )
            named = {"op": plan.spec.name, "family": plan.family, "label": str(plan), "target": machine.target.name}
            families.append({**named, "sizes": sizes})
    return {
        "campaign": campaign.name,
        "target": ", ".join(dict.fromkeys(machine.target.name for machine in machines)),
        "budget_s": campaign.budget_s,
        "families": families,
    }
