"""Running release 0.1.0's own code, from the repository's history."""

import json
import subprocess
import sys

import pytest

from tests.support.harness import ROOT


def released(folder, script, *arguments):
    """What the script prints, as JSON."""
    if not (folder / "kernelpick").exists():
        command = [
            "git",
            "archive",
            "--prefix=kernelpick/",
            "21ca0cd",
            "core",
            "resolver",
            "configs",
            "store",
            "migrations",
        ]
        if (archive := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
            pytest.skip("needs the repository's history")
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    guard = f"import json, sys, kernelpick.core\nassert kernelpick.core.__file__.startswith({str(folder)!r})\n"
    command = [sys.executable, "-c", guard + script, *map(str, arguments)]
    return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)
