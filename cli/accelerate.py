"""`kernelpick accelerate`."""

from __future__ import annotations

import json
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelpick.cli import compare
from kernelpick.cli.common import (
    Channel,
    Db,
    Devices,
    Json,
    database,
    note,
    print_json,
    refuse_the_database,
    require,
    write_file,
)
from kernelpick.cli.tune import seconds, tuning_progress
from kernelpick.cli.tune_report import note_unfinished
from kernelpick.core.errors import InputError
from kernelpick.core.snapshot.trial import OUT_OF_BUDGET
from kernelpick.engines.comparison import verdict

if TYPE_CHECKING:
    from kernelpick.tuner.promotion.report import TuneReport

_RESUMES = "interrupted. What was tuned is saved; the same command resumes"


def accelerate(
    model: compare.Model,
    engine: compare.EngineName,
    output: Annotated[Path, typer.Option("--output", "-o", help="The snapshot file to write.")],
    budget: Annotated[
        str, typer.Option(help="For tuning, as in 90s or 5m. The engine's two starts come on top.")
    ] = "10m",
    tp: compare.Tp = 1,
    random_weights: compare.RandomWeights = False,
    layers: compare.Layers = None,
    requests: compare.Requests = compare.REQUESTS,
    context: compare.Context = compare.CONTEXT,
    engine_args: compare.EngineArgs = None,
    logs: compare.Logs = None,
    devices: Devices = None,
    channel: Channel = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Tune a model's layers as its engine builds them, compare with stock, and print the line to serve with."""
    require("tuner")
    budget_s = seconds(budget)
    _check_ahead(output, devices, db)
    job = compare.make_job(model, engine, tp, random_weights, layers, requests, context, engine_args)
    from kernelpick.store import Store

    folder = compare.log_folder(logs)
    # A bad database or channel shows before the engine's start.
    with Store(database(db), channel=channel), compare.interruptible(_RESUMES):
        stock = compare.measure("stock", job, {}, folder)
    census = stock.description["census"]
    if not census["workloads"]:
        reasons = "; ".join(dict.fromkeys(layer["why"] for layer in census["left"]))
        if as_json:
            print_json({"cases": [], "taken": [], "left": census["left"], "output": None, "serve": None})
        (note if as_json else print)(
            f"There is nothing to gain: kernelpick can take no layer of this model ({reasons})."
        )
        return

    report = _tune(model, census["workloads"], budget_s, output, devices, db, channel)
    write_file(folder / "tuning.json", json.dumps(report.to_dict(), indent=2))
    switches = {"KERNELPICK_APPLY": compare.kinds_to_apply(), "KERNELPICK_SOURCE": str(output.absolute())}
    with compare.interruptible(_RESUMES):
        result = verdict.compare(stock, compare.measure("tuned", job, switches, folder))

    serve = None
    if result.taken and not result.problems and any(case.outcome == "faster" for case in result.cases):
        # A lone config stands for a model that is elsewhere.
        command = ["MODEL" if word == job.model != model else word for word in stock.description["serve"]]
        serve = " ".join([*(f"{name}={shlex.quote(value)}" for name, value in switches.items()), shlex.join(command)])
    compare.publish(model, job, result, folder, as_json, output=str(output), serve=serve, tuning_s=report.elapsed_s)
    say = note if as_json else print
    if serve:
        say(f"\nServe with:\n  {serve}")
    elif not result.problems:
        cause = "no case is faster beyond its noise" if result.taken else "no layer was taken"
        unfinished = any(size.outcome == OUT_OF_BUDGET for family in report.families for size in family.sizes)
        say(f"\nThere is nothing to gain{' so far' * unfinished}: {cause}. Serve the model as you do now.")
    with Store(database(db), channel=channel) as store:
        compare.keep(store, model, job, result)
    compare.exit_on_problems(result)


def _check_ahead(output: Path, devices: str | None, db: str | None) -> None:
    """What would otherwise fail only after minutes."""
    from kernelpick.tuner.executors.opening import parse_devices

    parse_devices(devices)
    refuse_the_database(output, db)
    if os.access(f"{output}/", os.F_OK) or not os.access(f"{output.parent}/", os.W_OK):
        raise InputError(f"cannot write {output}. Name a file in a folder that you can write to")


def _tune(
    model: str,
    workloads: list[dict[str, Any]],
    budget_s: float,
    output: Path,
    devices: str | None,
    db: str | None,
    channel: str | None,
) -> TuneReport:
    with tuning_progress(ray=None) as progress:
        from kernelpick.engines.comparison.campaign import campaign_for
        from kernelpick.store.opening import open_store
        from kernelpick.tuner.campaign.definition import Campaign
        from kernelpick.tuner.executors.opening import open_fleet
        from kernelpick.tuner.workflows.tuning import run_campaign

        note(f"tuning {len(workloads)} families for up to {budget_s:g} s")
        with (
            open_fleet((), devices, None, Campaign.model_fields["timeout"].default) as fleet,
            open_store(database(db), channel) as store,
        ):
            campaign = campaign_for(model, workloads, budget_s, fleet.machines[0].ops, fleet.machines[0].target)
            report = run_campaign(campaign, fleet, store, progress=progress)
            snapshot = store.live_snapshot()
    write_file(output, snapshot.to_json())
    note(f"wrote snapshot {snapshot.digest[:12]} to {output}, after {report.elapsed_s:.0f} s of tuning")
    note_unfinished(report)
    for problem in report.problems[:5]:
        note(f"warning: no winner for {problem}")
    return report
