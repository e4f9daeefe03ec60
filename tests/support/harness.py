"""What several test files need: the command line, a server, golden vectors."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from kernelpick.store import Store

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "data"
NO_SHARED = "needs the golden vectors or samples in ../shared/data"
PLANTED = str(Path(__file__).with_name("planted.py"))
KERNELPICK = [sys.executable, "-m", "kernelpick.cli"]


def python_path(*folders):
    """A `PYTHONPATH` of these folders, and of the one that makes each Python start sooner."""
    return os.pathsep.join(map(str, [*folders, Path(__file__).with_name("site")]))


def run(*arguments, status=0, **environment):
    done = subprocess.run(
        [*KERNELPICK, *map(str, arguments)], capture_output=True, text=True, timeout=600, env=os.environ | environment
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def is_running(pid):
    with contextlib.suppress(OSError):
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    return False


def write_campaign(folder, *workloads, **settings):
    path = folder / "campaign.yaml"
    path.write_text(yaml.safe_dump({"budget": "2m", "workloads": list(workloads), **settings}))
    return path


def stored_trials(db, op):
    with Store(db) as store:
        return [trial for subject in store.subjects(op) for trial in store.trials(subject)]


@contextlib.contextmanager
def server(db, *options, **environment):
    """A real server on a free loopback port. Yields its URL."""
    command = [*KERNELPICK, "serve", "--port", "0", "--no-request-log", "--db", db, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            line = process.stderr.readline()
            assert "serving on" in line, line + process.stderr.read()
            yield re.search(r"http://\S+", line)[0]
        finally:
            process.kill()


def shared(*parts):
    """Only a missing folder is a reason to skip. A file that is missing from it fails."""
    if not SHARED.exists():
        pytest.skip(NO_SHARED)
    path = SHARED.joinpath(*parts)
    assert path.exists(), f"{path} is missing"
    return path


def golden(name, device):
    with np.load(shared("golden", f"{name}.npz")) as arrays:
        return {
            key.removesuffix("_bf16"): (
                torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
                if key.endswith("_bf16")
                else torch.from_numpy(array)
            ).to(device)
            for key, array in arrays.items()
        }
