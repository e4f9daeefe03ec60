"""A real Ray cluster of two nodes on loopback, with token authentication. The last test kills one of them."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.tuner.executors import connection
from kernelpick.tuner.executors.opening import open_fleet
from tests.cli.test_tune import MANY, is_running, wait_for
from tests.support.harness import PLANTED, stored_trials, write_campaign

TOKEN = secrets.token_hex(32)
AUTH = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN}
DRIVER = """
import json, sys
from kernelpick.core.errors import KernelpickError
from kernelpick.tuner import tune
campaign, db, address, module, *devices = sys.argv[1:]
try:
    print(json.dumps(tune(campaign, db, ray=address, modules=[module], devices=(devices or [None])[0]).to_dict()))
except KernelpickError as error:
    sys.exit(str(error))
"""


@contextlib.contextmanager
def node(folder, name, gpus, *head, **environment):
    log = Path(folder, name)
    log.touch()
    with subprocess.Popen(
        [sys.executable, Path(__file__).parents[1] / "support" / "ray_node.py", folder, str(gpus), *head],
        env=os.environ | AUTH | {"PLANTED_LOG": str(log), **environment},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield SimpleNamespace(address=address, log=log, pid=process.pid)


@pytest.fixture(scope="module")
def cluster():
    """The second node claims a GPU, on which Ray sets no variable."""
    pytest.importorskip("ray")
    gpus = {"CUDA_VISIBLE_DEVICES": "5,7", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # Short, since sockets go in it.
        node(folder, "head", 0) as head,
        node(folder, "other", 1, head.address, **gpus) as other,
    ):
        yield head, other


def driver(cluster, tmp_path, db, module, *devices, workloads=(MANY,), **environment):
    return subprocess.Popen(
        [sys.executable, "-c", DRIVER, write_campaign(tmp_path, *workloads), db, cluster[0].address, module, *devices],
        env=os.environ | AUTH | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def refusal(process):
    printed, said = process.communicate(timeout=120)
    assert (process.returncode, printed, len(said.splitlines())) == (1, "", 1), said
    return said


def test_an_address_that_is_no_cluster_fails_in_time(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setattr(connection, "JOIN_TIMEOUT_S", 4)
    for name, value in AUTH.items():  # With no token, Ray refuses before it connects.
        monkeypatch.setenv(name, value)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(KernelpickError, match="no Ray cluster answers at"), open_fleet((), None, address, 1):
            pass
        silent.listen()
        with pytest.raises(KernelpickError, match="within 4 s"), open_fleet((), None, address, 1):
            pass


@pytest.mark.parametrize(
    ("address", "devices", "message"),
    [
        ("local", None, "takes the HOST:PORT"),  # To Ray, that means a new cluster.
        ("ray://127.0.0.1:10001", None, "takes the HOST:PORT"),
        ("127.0.0.1:99999", None, "takes the HOST:PORT"),
        ("127.0.0.1:1", "0,1", "Ray assigns the GPUs"),
    ],
)
def test_bad_input_is_refused_before_any_connection(address, devices, message, monkeypatch):
    monkeypatch.setattr(socket, "create_connection", None)
    with pytest.raises(InputError, match=message), open_fleet((), devices, address, 1):
        pass


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(socket, "create_connection", None)
    with pytest.raises(KernelpickError, match=r"kernelpick\[ray\]"), open_fleet((), None, "127.0.0.1:1", 1):
        pass


def test_a_wrong_token_is_refused_and_not_printed(cluster, tmp_path, db):
    wrong = secrets.token_hex(32)
    said = refusal(driver(cluster, tmp_path, db, PLANTED, RAY_AUTH_TOKEN=wrong))
    assert "RAY_AUTH_TOKEN" in said
    assert wrong not in said and TOKEN not in said


def test_an_actor_shows_its_child_one_gpu_and_a_bad_module_names_the_node(cluster, tmp_path, db):
    (tmp_path / "shows.py").write_text("import os\nraise OSError(f\"sees [{os.environ['CUDA_VISIBLE_DEVICES']}]\")\n")
    said = refusal(driver(cluster, tmp_path, db, tmp_path / "shows.py"))
    assert "on worker 0 of node 127.0.0.1" in said and "sees [5]" in said


def test_the_cluster_is_not_shown_the_command_line_and_a_callers_own_connection_is_kept(cluster, tmp_path):
    script = """
import sys
from kernelpick.tuner.executors.connection import connected
with connected(sys.argv[1]) as driver:
    assert len(driver.nodes()) == 2 and "ray" not in sys.modules
import ray
ray.init(sys.argv[1])
with connected(sys.argv[1]) as driver:
    assert len(driver.nodes()) == 2
jobs = sorted(ray._private.state.jobs(), key=lambda job: job["JobID"])
print([sys.argv[2] in job["Entrypoint"] for job in jobs[-2:]])
"""
    environment = os.environ | AUTH | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    command = [sys.executable, "-c", script, cluster[0].address, "a-password"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout == "[False, True]\n", done.stderr


def test_a_killed_node_is_not_blamed_and_its_family_moves_on(cluster, tmp_path, db):
    psutil = pytest.importorskip("psutil")  # Ray brings its own.
    head, other = cluster
    workloads = [{**MANY, "shape": {"hidden": hidden}} for hidden in (64, 128)]
    workloads.append({**MANY, "variants": ["broken"], "space": {"how": ["aborts"]}, "weight": 0.001})
    with driver(cluster, tmp_path, db, PLANTED, "cpu", workloads=workloads) as process:
        wait_for(lambda: len(set(other.log.read_text().splitlines())) >= 8 or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()
        ours = [p for root in (head.pid, other.pid, process.pid) for p in psutil.Process(root).children(recursive=True)]
        sockets = [s for p in (*ours, psutil.Process(process.pid)) for s in p.net_connections()]
        # The child goes first, as it may when a machine shuts down. Its actor lives to report the death.
        os.kill(int(other.log.read_text().split()[0]), signal.SIGKILL)
        time.sleep(0.2)
        os.killpg(other.pid, signal.SIGKILL)
        printed, said = process.communicate(timeout=120)
    assert process.returncode == 0, said
    assert "going on without node 127.0.0.1" in said and "Traceback" not in said, said
    *honest, broken = json.loads(printed)["families"]
    assert [(f["trials"], f["failures"], f["sizes"][0]["outcome"]) for f in honest] == [(31, {}, "promoted")] * 2
    assert "SIGABRT" in broken["failures"]["crash"]["example"]  # On a node that lives, a crash is the candidate's.
    trials = [t for t in stored_trials(db, "planted") if t.stage != "final" and t.candidate.variant == "many"]
    assert list(Counter(trial.candidate for trial in trials).values()) == [2] * 30
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} <= {"127.0.0.1", "::1"}
    children = {line.split()[0] for one in cluster for line in one.log.read_text().splitlines()}
    wait_for(lambda: not any(map(is_running, children)))
