"""No cluster has run `deploy/`. Its files are held to Kubernetes' schemas, and its commands are run here."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml

from kernelpick.store import Store
from tests.support.engine_files import GEMM_FILE, GEMM_HEADER, gemm_row, write
from tests.support.harness import ROOT, write_campaign
from tests.support.in_process import run

FOLDERS = sorted(path.parent for path in (ROOT / "deploy").glob("*/kustomization.yaml"))


def resources(folder):
    names = yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]
    return [document for name in names for document in yaml.safe_load_all((folder / name).read_text())]


def pods(name):
    specs = (each["spec"] for each in resources(ROOT / "deploy" / name) if each["kind"] != "Service")
    return [spec.get("jobTemplate", {"spec": spec})["spec"]["template"]["spec"] for spec in specs]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_resources_fit_the_schemas(folder):
    for resource in resources(folder):
        kubernetes_validate.validate(resource, "1.30", strict=True)
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(resource | {"spec": resource["spec"] | {"typo": 1}}, "1.30", strict=True)


@pytest.mark.skipif(not shutil.which("kubectl"), reason="needs kubectl")
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_kustomize_builds_them(folder):
    command, no_cluster = ["kubectl", "kustomize", folder], os.environ | {"KUBECONFIG": os.devnull}
    built = subprocess.run(command, env=no_cluster, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert len(list(yaml.safe_load_all(built))) == len(resources(folder)) and "image: registry.example/" in built


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_commands_run(db, tmp_path):
    """With loopback for the cluster's network, the CPU for a GPU, and a smaller campaign."""
    secret = {"db": db, "token": "reads", "report-token": "reports", "write-token": "writes"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    url, tuned = f"http://127.0.0.1:{port}", tmp_path / "tuned"
    campaign = write_campaign(tmp_path, {"op": "router_scores", "shape": {"experts": 8}, "tokens": [1]})
    here = {"0.0.0.0": "127.0.0.1", "8470": port, "http://kernelpick:8470": url, "/cache": str(tmp_path)}
    here["quickstart"] = str(campaign)

    def start(container, *more, **options):
        given = {
            each["name"]: each.get("value") or secret[each["valueFrom"]["secretKeyRef"]["key"]]
            for each in container["env"]
        }
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KERNELPICK_")}
        environment |= {name: here.get(value, value) for name, value in given.items()}
        environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
        return subprocess.Popen([*(here.get(w, w) for w in container["command"]), *more], env=environment, **options)

    (pod,), (engine,), (job, nightly) = pods("server"), pods("engine"), pods("amd")
    (serving,) = pod["containers"]
    assert [[each["containers"][0][key] for key in ("command", "env")] for each in pods("nvidia")] == [
        [each["containers"][0][key] for key in ("command", "env")] for each in (job, nightly)
    ]
    assert start(pod["initContainers"][0]).wait() == 0
    run("import", write(tmp_path / GEMM_FILE, GEMM_HEADER, gemm_row(16)), "--db", db)
    with start(serving, "--no-request-log", stderr=subprocess.PIPE, text=True) as server:
        try:
            assert url in server.stderr.readline()
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                assert httpx.get(url + serving[probe]["httpGet"]["path"], trust_env=False, timeout=60).is_success
            tuned.mkdir()
            assert start(engine["initContainers"][0], cwd=tuned).wait() == 0
            for tuning in (job, nightly):
                assert start(tuning["containers"][0], "--devices", "cpu").wait() == 0
        finally:
            server.kill()
    assert [f"/tuned/{file.name}" for file in tuned.iterdir()] == [engine["containers"][0]["env"][0]["value"]]
    assert gemm_row(16) in (tuned / GEMM_FILE).read_text()
    with Store(db) as store:
        assert [(each["channel"], each["status"]) for each in store.campaigns()] == [("canary", "finished")]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, as the tuner's image is")
def test_the_database_that_the_tuners_image_writes_is_the_servers(tmp_path):
    text = (ROOT / "Dockerfile").read_text()
    step = next(line for line in text.splitlines() if line.startswith("RUN install -d"))
    subprocess.run(step.removeprefix("RUN ").replace("/data", str(tmp_path)), shell=True, check=True)
    run("import", write(tmp_path / GEMM_FILE, GEMM_HEADER, gemm_row(1)), "--db", db := tmp_path / "kernelpick.db")
    assert db.stat().st_size
    assert f"USER {db.stat().st_uid}:{db.stat().st_gid}" in text
