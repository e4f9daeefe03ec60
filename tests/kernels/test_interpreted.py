"""The portable Triton kernels, run on the CPU."""

import os
import subprocess
import sys

import pytest
import triton

from tests.support.harness import ROOT


@pytest.mark.skipif(triton.__version__ < "3.9", reason="before 3.9, the interpreter cannot run these kernels")
def test_the_variants_for_amd_pass_under_the_interpreter(pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "interpreted and not gpu", "tests"]
    command += ["--thorough"] * pytestconfig.getoption("thorough")
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert " passed" in done.stdout
