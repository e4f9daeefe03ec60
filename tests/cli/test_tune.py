"""`kernelpick tune` as a user runs it: the whole loop, interruptions, the budget and bad input."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx
import pytest

from kernelpick.resolver import Resolver
from kernelpick.store import Store
from tests.support import harness
from tests.support.harness import KERNELPICK, PLANTED, is_running, server, stored_trials, write_campaign
from tests.support.in_process import run, run_json

ROUTER = {"op": "router_projection", "shape": {"hidden": 256, "experts": 64}, "tokens": [1, 4]}
MANY = {"op": "planted", "tokens": [4], "variants": ["many"]}


def test_tune_then_the_server_and_the_resolver_give_the_winners(db, tmp_path):
    report = harness.run_json(
        "tune", write_campaign(tmp_path, ROUTER), "--db", db, "--devices", "cpu", TRITON_INTERPRET="1"
    )
    assert (report["target"], report["timing"]) == ("cpu", "eager")
    trials = stored_trials(db, "router_projection")
    assert {trial.candidate.variant for trial in trials} == {"torch"}
    assert len({trial.candidate for trial in trials}) == 8
    assert all(trial.cache_policy and trial.errors["worst"] <= trial.errors["worst_tolerance"] for trial in trials)
    assert {len(trial.samples_us) for trial in trials if trial.stage == "final" and trial.tokens == 4} == {25}
    with server(db) as url:
        for size in report["families"][0]["sizes"]:
            asked = {"target": "cpu", "tokens": size["tokens"], **ROUTER["shape"]}
            choice = httpx.get(f"{url}/v1/resolve/router_projection", params=asked).json()
            assert choice == Resolver(url).resolve("router_projection", **asked).to_dict()
            assert (choice["match"], choice["evidence"], choice["snapshot"]) == (
                "exact",
                "measured",
                report["snapshot"],
            )
            assert (choice["config"], choice["latency_us"]) == (size["config"], size["latency_us"])


def test_dry_run_then_no_publish_then_publish(db, tmp_path):
    tune = ("tune", write_campaign(tmp_path, ROUTER), "--db", db, "--devices", "cpu")
    resolve = ("resolve", "router_projection", "--target", "cpu", "tokens=1", "hidden=256", "experts=64", "--db", db)
    assert [(size["new"], size["measured"]) for size in run_json(*tune, "--dry-run")["families"][0]["sizes"]] == [
        (8, 0)
    ] * 2
    assert not Path(db).exists()
    table = run(*tune, "--no-publish").stdout
    assert all(heading in table for heading in ("winner", "time us", "vs PyTorch", "of floor", "not published"))
    assert [(size["new"], size["measured"]) for size in run_json(*tune, "--dry-run")["families"][0]["sizes"]] == [
        (0, 8)
    ] * 2
    assert run_json(*resolve)["match"] == "default"
    run("snapshot", "publish", "--db", db)
    assert run_json(*resolve)["match"] == "exact"


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
def test_an_interrupted_run_leaves_no_child_and_resumes(db, tmp_path, stop):
    log = tmp_path / "calls"
    log.touch()
    arguments = ["tune", str(write_campaign(tmp_path, MANY)), "--db", db, "--module", PLANTED, "--devices", "cpu"]
    with subprocess.Popen(
        [*KERNELPICK, *arguments],
        env=os.environ | {"PLANTED_LOG": str(log)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_for(lambda: len(set(log.read_text().splitlines())) >= 8)
        os.killpg(process.pid, stop)
        said = process.communicate()[1]
    assert "Traceback" not in said
    assert stop == signal.SIGKILL or ("the same command resumes" in said and process.returncode == 1)
    wait_for(lambda: not is_running(log.read_text().split()[0]))
    saved = stored_trials(db, "planted")
    may_lose = 1 if stop == signal.SIGINT else 2
    assert len(set(log.read_text().splitlines())) - may_lose <= len(saved) < 31

    report = run_json(*arguments)
    assert report["families"][0]["trials"] == 31 - len(saved)
    counts = Counter(trial.candidate for trial in stored_trials(db, "planted") if trial.stage != "final")
    assert (len(counts), set(counts.values())) == (31, {1})


def test_a_short_budget_stops_the_search_and_keeps_the_best_so_far(db, tmp_path):
    report = run_json(
        "tune", write_campaign(tmp_path, MANY), "--budget", "1s", "--db", db, "--module", PLANTED, "--devices", "cpu"
    )
    (family,) = report["families"]
    assert 1 <= family["trials"] < 31
    assert family["sizes"][0]["latency_us"] is not None


def test_a_hang_does_not_outlast_the_budget_and_is_not_blamed_for_it(db, tmp_path):
    campaign = write_campaign(tmp_path, {**MANY, "variants": ["hangs"]}, budget="2s", timeout="1h")
    (family,) = run_json("tune", campaign, "--db", db, "--module", PLANTED, "--devices", "cpu")["families"]
    assert (family["sizes"][0]["variant"], family["failures"]) == ("honest", {})


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="there a lock has a name under the default start method too")
def test_a_librarys_lock_in_a_child_leaves_no_warning(db, tmp_path):
    module, campaign = tmp_path / "locking.py", write_campaign(tmp_path, ROUTER)
    module.write_text(f"{Path(PLANTED).read_text()}\nimport multiprocessing\nLOCK = multiprocessing.RLock()\n")
    done = harness.run("tune", campaign, "--db", db, "--module", module, "--devices", "cpu")
    assert "is live" in done.stdout and "leaked" not in done.stderr


def test_a_script_without_a_main_guard_tunes_once_and_never_imports_torch(db, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom kernelpick.tuner import Campaign, Workload, tune\n"
        f"report = tune(Campaign(workloads=[Workload(**{ROUTER})]), {db!r}, devices='cpu')\n"
        "print(report.target, 'torch' in sys.modules)\n"
    )
    assert subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout == "cpu False\n"
    with Store(db) as store:
        assert [campaign["status"] for campaign in store.campaigns()] == ["finished"]


@pytest.mark.parametrize(
    ("workload", "options", "message"),
    [
        ({**ROUTER, "op": "router_projektion"}, [], "Did you mean 'router_projection'?"),
        ({**ROUTER, "shape": {"hidden": -1, "experts": 8}}, [], "hidden must be a whole number from 1"),
        (ROUTER, ["--budget", "soon"], "--budget: 'soon' is not a duration"),
        (ROUTER, ["--module", "no_such_module"], "cannot load ops from no_such_module"),
        (ROUTER, ["--devices", "all of them"], "--devices takes cpu or one GPU's index"),
        (ROUTER, ["--devices", "77"], "GPU"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(db, tmp_path, workload, options, message):
    # A process of its own shows all that it and its children print. One whose child fails will do.
    runner = harness.run if "--module" in options else run
    done = runner("tune", write_campaign(tmp_path, workload), "--db", db, *options, status=2)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not Path(db).exists()


def test_a_damaged_database_is_left_as_it_is(db, tmp_path):
    Path(db).write_bytes(b"not a database" * 100)
    assert "cannot use the database" in run("tune", write_campaign(tmp_path, ROUTER), "--db", db, status=2).stderr
    assert Path(db).read_bytes() == b"not a database" * 100


def test_a_campaign_that_leaves_nothing_to_search_says_so(db, tmp_path):
    campaign = write_campaign(tmp_path, {**ROUTER, "variants": ["wave_rows"], "space": {"waves_per_eu": [4]}})
    said = harness.run("tune", campaign, "--db", db, "--devices", "cpu", "--dry-run").stderr
    assert "nothing to search on cpu" in said
    assert "no variant has the parameter waves_per_eu on cpu" in said


def test_a_shape_beyond_the_memory_is_refused_before_it_is_allocated(db, tmp_path):
    campaign = write_campaign(tmp_path, {**ROUTER, "shape": {"hidden": 2**24, "experts": 2**24}, "tokens": [1]})
    assert "needs more than this machine's" in run("tune", campaign, "--db", db, "--devices", "cpu", status=1).stderr
