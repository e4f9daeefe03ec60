# ruff: noqa: F811 - the fixtures are imported.
"""A release from a miss to a ban, with real processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import httpx

from kernelpick.store import Store
from tests.support import in_process
from tests.support.harness import KERNELPICK, server
from tests.support.mock_server import eventually
from tests.support.postgres import any_db  # noqa: F401

TOKENS = {"KERNELPICK_TOKEN": "reads", "KERNELPICK_REPORT_TOKEN": "reports", "KERNELPICK_WRITE_TOKEN": "writes"}
SHAPE = {"tokens": 3, "hidden": 64, "experts": 24}
ENGINE = f"""
import json, sys
from kernelpick.resolver import Resolver

resolver = Resolver(poll_s=0.2, timeout_s=60)
for _ in sys.stdin:
    print(json.dumps(resolver.resolve("router_projection", target="cpu", **{SHAPE}).to_dict()), flush=True)
"""


@contextlib.contextmanager
def process(command, **given):
    """It sees none of kernelpick's variables but those given."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KERNELPICK_")}
    environment |= {f"KERNELPICK_{name.upper()}": str(value) for name, value in given.items()}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as child:
        try:
            yield child
        finally:
            child.kill()


def choice_of(engine):
    print(file=engine.stdin, flush=True)
    return json.loads(engine.stdout.readline())


def follows(engine, digest):
    eventually(lambda: choice_of(engine)["snapshot"] == digest, 60)
    return choice_of(engine)


def plant_a_regression(db):
    """Another config goes live in canary, which a final found 30% slower than stable's winner."""
    with Store(db, channel="canary") as store:
        (subject,) = store.subjects("router_projection")
        tuned, trials = store.promotion(subject), store.trials(subject)
        (winner,) = tuned.winners
        best = next(t for t in reversed(trials) if t.candidate == winner.candidate and t.tokens == 3)
        other = next(t for t in trials if t.candidate != winner.candidate and t.status == "ok")
        final = [replace(t, samples_us=(us,), stage="final", heat="planted") for t, us in ((best, 10.0), (other, 13.0))]
        campaign = store.begin_campaign({"name": "planted"}, "cpu", subject.toolchain, [])
        store.add_trials(campaign, subject, final)
        store.promote(campaign, replace(tuned, winners=[replace(winner, candidate=other.candidate)]), {})
        store.end_campaign(campaign, "finished")
        store.publish("planted")


def test_a_miss_is_tuned_into_canary_gated_promoted_and_banned(any_db, tmp_path):
    def operator(*arguments, **options):
        return in_process.run_json(*arguments, "--db", any_db, **options)

    first = operator("snapshot", "start", "canary")["snapshot"]
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(server(any_db, **TOKENS, KERNELPICK_WRITE_CHANNEL="canary"))
        settings = {"source": url, "token": "reads", "report_token": "reports", "cache": tmp_path / "engines"}
        canary, stable = (
            stack.enter_context(process([sys.executable, "-c", ENGINE], channel=name, **settings))
            for name in ("canary", "stable")
        )
        missed = choice_of(stable)
        assert (choice_of(canary), missed["match"], missed["snapshot"]) == (missed, "default", first)
        eventually(lambda: all(operator("report", "--channel", name)["targets"] for name in ("canary", "stable")), 60)

        tune = [
            "tune",
            "--from-traffic",
            "--watch",
            "--server",
            url,
            "--channel",
            "canary",
            "--devices",
            "cpu",
            "--json",
        ]
        with process([*KERNELPICK, *tune], write_token="writes", cache=tmp_path / "gpu") as tuner:
            tuned = json.loads(tuner.stdout.readline())["report"]["snapshot"]
            tuner.send_signal(signal.SIGTERM)
            assert tuner.wait(60) == 0
        won = follows(canary, tuned)
        assert (won["match"], won["evidence"], choice_of(stable)) == ("exact", "measured", missed)
        (run,) = httpx.get(f"{url}/v1/campaigns", auth=("", "reads"), trust_env=False).json()["campaigns"]
        assert (run["channel"], run["status"], list((tmp_path / "gpu").rglob("*.db"))) == ("canary", "finished", [])

        assert operator("snapshot", "promote", "canary", "--max-regression", "2%")["snapshot"] == tuned
        assert follows(stable, tuned) == won

        plant_a_regression(any_db)
        refusal = operator("snapshot", "promote", "canary", "--max-regression", "2%", status=1)["error"]
        assert "30.0% slower at tokens=3" in refusal and operator("snapshot", "list")["live"] == tuned
        assert follows(canary, operator("snapshot", "rollback", "--channel", "canary")["snapshot"]) == won

        shape = (f"{name}={value}" for name, value in SHAPE.items())
        banned = operator("forbid", "router_projection", "--target", "cpu", *shape, "--reason", "it hangs")["snapshot"]
        for engine in (stable, canary):
            assert follows(engine, banned)["config"] != won["config"]
