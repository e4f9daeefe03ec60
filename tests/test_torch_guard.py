"""The guard that keeps an install from replacing a ROCm torch or its Triton."""

import os
import subprocess
import sys

import pytest

from tests.support.harness import ROOT


@pytest.mark.parametrize(
    ("package", "edit", "message"),
    [
        ("torch", "", None),
        ("torch", "version.hip = None", "ROCm build: 7.2 -> none"),
        ("triton", "__version__ = '3.9.0'", "triton: 3.6.0"),
    ],
)
def test_it_fails_only_when_the_command_changes_them(tmp_path, package, edit, message):
    sources = {
        "torch": "__version__ = '2.10.0'\nclass version:\n    hip = '7.2'\n",
        "triton": "__version__ = '3.6.0'\n",
    }
    for name, source in sources.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(source)
    install = f"open({str(tmp_path / package / '__init__.py')!r}, 'a').write({edit!r})"
    command = [sys.executable, ROOT / "scripts" / "torch_guard.py", sys.executable, "-c", install]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == (1 if message else 0), done.stderr
    assert message is None or message in done.stderr
